"""What must hold after every round, whatever was done to it."""

import tempfile
from itertools import groupby, pairwise
from pathlib import Path

import torch

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.drill.services import FILES, ROWS, descendants, drivers
from tests.support.waiting import wait_for


def never_two_jobs(run):
    """By three witnesses, since Ray's record does not outlive its head."""
    assert not run.together, f"these drivers ran together: {run.together}"
    turns = [job for job, _ in groupby(run.steps.read_text().split())]
    assert len(turns) == len(set(turns)), f"the workers of two jobs took steps in turn: {turns}"
    own = [job for job in run.site.ray.api.get("/api/jobs/").json() if job["submission_id"]]
    for task in ("preprocess", "train"):
        where = {"airflow_run_id": run.key[1], "airflow_task_id": task}.items()
        jobs = sorted((job for job in own if where <= job["metadata"].items()), key=lambda job: job["start_time"])
        for earlier, later in pairwise(jobs):
            assert earlier["end_time"] <= later["start_time"], f"{later['submission_id']} started too early"


def nothing_left(site):
    def left():
        jobs = site.ray.api.get("/api/jobs/").json()
        # Ray Data keeps a few detached actors for the cluster as a whole, which hold no resources.
        actors = [a for a in site.listed("actors") if not a["is_detached"] or "Placement" in a["class_name"]]
        return [
            *(job["submission_id"] for job in jobs if job["status"] in ("PENDING", "RUNNING")),
            *(actor["class_name"] for actor in actors if actor["state"] != "DEAD"),
            *("a placement group" for group in site.listed("placement_groups") if group["state"] != "REMOVED"),
            *(line[0] for _, line in descendants() if line[0].startswith("ray::RayTrainWorker")),
            *drivers(),
        ]

    try:
        wait_for(lambda: not left(), "the cluster to be empty", timeout=60, interval=0.5)
    except AssertionError:
        raise AssertionError(f"left on the cluster: {left()}") from None


def _weights(storage, uri):
    with tempfile.TemporaryDirectory() as folder:
        # The download is checked against the size and the checksum in the metadata.
        return torch.load(Checkpoint.open(storage, uri).download(Path(folder)), weights_only=True)["state_dict"]


def published_weights(run):
    """Open all that the round published, and return its final and its promoted weights."""
    storage, store = run.site.storage, Store(run.site.storage, run.store)
    prepared, trained, promoted = (run.site.airflow.xcom(*run.key, task) for task in ("preprocess", "train", "promote"))
    dataset = Dataset.open(storage, prepared["dataset_uri"])
    assert {split: len(dataset.to_arrow(split)) for split in dataset.splits} == prepared["rows_by_split"]
    assert sum(prepared["rows_by_split"].values()) == FILES * ROWS
    for checkpoint in Run(store, trained["run_uri"]).checkpoints():
        _weights(storage, checkpoint.uri)
    history = [entry.checkpoint_uri for entry in Alias(store, "drilled", "production").history()]
    assert history == [promoted["checkpoint_uri"]] == [trained["checkpoint_uri"]], f"the alias has {history}"
    return {key: _weights(storage, trained[key]) for key in ("last_checkpoint_uri", "checkpoint_uri")}


def check(run, undisturbed):
    """Returns the round's weights."""
    states = {task["task_id"]: task["state"] for task in run.tasks()}
    assert set(states.values()) == {"success"}, f"the tasks ended as {states}"
    nothing_left(run.site)
    never_two_jobs(run)
    weights = published_weights(run)
    torch.testing.assert_close(weights, undisturbed or weights, atol=0, rtol=0)
    return weights
