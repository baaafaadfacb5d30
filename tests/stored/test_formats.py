"""What a release stored, every later one opens and continues. Each folder `v<format version>` is such a store."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from airflow_provider_rayxla import RayXLATrainOperator
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import NewerFormatError, StoreError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.task import Record
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.pruning.removal import prune
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.rollback import roll_back
from airflow_provider_rayxla.store.root import FORMAT_VERSION, Store
from tests.support import data
from tests.support.planning import files_of, plan_of, recording
from tests.support.preprocessing import Preprocessor
from tests.support.training import work

SAMPLES = sorted(Path(__file__).parent.glob("v*"))
SERVED = """
from stored_model import Line
class Served(Line):
    def predict_step(self, batch):
        return self.layers(batch["x"])[:, 0]
"""


@pytest.fixture(params=SAMPLES, ids=lambda sample: sample.name)
def old(request, s3, tmp_path):
    """The sample, back at the URIs where it was written, with what Airflow kept of it. Its code is in `code`."""
    sample, storage = request.param, Storage(s3.client)
    store = Store(storage, f"s3://mlops/{sample.name}")
    for name, root in (("store", store.root), ("source", f"s3://raw/{sample.name}")):
        storage.delete([entry.uri for entry in storage.list(f"{root}/")])
        for path in filter(Path.is_file, (sample / name).rglob("*")):
            storage.upload(path, f"{root}/{path.relative_to(sample / name)}")
    kept = json.loads((sample / "airflow.json").read_text())
    code_uri = Checkpoint.open(storage, kept["trained"]["checkpoint_uri"]).metadata["code_uri"]
    shutil.unpack_archive(code_uri.replace(store.root, str(sample / "store")), tmp_path / "code")
    return SimpleNamespace(**kept, sample=sample, store=store, storage=storage)


def weights_of(storage, uri, folder):
    return torch.load(Checkpoint.open(storage, uri).download(folder), weights_only=True)["state_dict"]


since_format_2 = pytest.mark.parametrize("old", SAMPLES[1:], ids=lambda sample: sample.name, indirect=True)
since_the_full_format_3 = pytest.mark.parametrize("old", SAMPLES[3:], ids=lambda sample: sample.name, indirect=True)


def test_the_current_format_has_a_sample():
    assert f"v{FORMAT_VERSION}" in [sample.name for sample in SAMPLES]


def test_its_dataset_opens_keeps_its_shards_and_a_new_file_adds_to_it(old, s3, tmp_path):
    dataset, preprocess = (
        Dataset.open(old.storage, old.dataset["dataset_uri"]),
        Preprocessor(s3, old.store.root, tmp_path),
    )
    rows = {split: dataset.to_arrow(split).to_pandas() for split in dataset.splits}

    assert {split: len(frame) for split, frame in rows.items()} == old.dataset["rows_by_split"]
    assert sorted([*rows["train"].y, *rows["val"].y]) == pytest.approx(sorted(data.points(60).y))
    assert np.stack(rows["train"].x).mean(axis=0) == pytest.approx(0, abs=1e-6) != dataset.state["means"]
    # What an earlier reader has cached is read once more. A manifest of format 1 then gains its contract.
    checked, again = (preprocess(**old.arguments["preprocess"]) for _ in range(2))
    assert checked["files_processed"] == (old.sample.name in ("v1", "v2"))
    assert preprocess.open(again).raw_statistics("train").columns["y"].mean == pytest.approx(rows["train"].y.mean())
    assert (again["cache"], preprocess.open(again).record.splits) == ("hit", dataset.record.splits)
    assert (again["dataset_uri"] == dataset.uri) == (old.sample.name != "v1")
    data.put(s3, f"{old.arguments['preprocess']['source']}/more.csv", data.points(10, 1, first_id=60))
    more = preprocess(**old.arguments["preprocess"], state_from=old.dataset)
    assert (more["files_processed"], more["files_reused"]) == (1, 1)


def test_its_checkpoint_gives_its_recorded_metric_from_a_copy_of_the_store_in_a_folder(old, tmp_path):
    copy = shutil.copytree(old.sample / "store", tmp_path / "elsewhere")
    checkpoint = Checkpoint.open(Storage(), old.trained["checkpoint_uri"].replace(old.store.root, str(copy)))
    rows = Dataset.open(Storage(), checkpoint.metadata["dataset_uri"]).to_arrow("val").to_pandas()

    loss = checkpoint.load_model().loss({"x": torch.tensor(np.stack(rows.x)), "y": torch.tensor(rows.y.to_numpy())})

    assert checkpoint.metadata["metrics"] == old.trained["metrics"] == {"val_loss": pytest.approx(loss.item(), 1e-5)}


@since_format_2
def test_its_table_is_still_the_same_dataset_with_its_estimator_and_statistics(old, s3, tmp_path):
    dataset = Dataset.open(old.storage, old.table["dataset_uri"])
    _, again = (Preprocessor(s3, old.store.root, tmp_path)(**old.arguments["table"]) for _ in range(2))

    assert (again["job"], again["dataset_uri"], again["rows_by_split"]) == (False, dataset.uri, {"train": 4, "test": 2})
    scaled = dataset.state["scaler"].transform(data.points(6)[["a"]].to_numpy())
    assert dataset.to_arrow("test")["x"].to_pylist() == scaled[4:].tolist()
    assert dataset.statistics["x[0]"].mean == pytest.approx(scaled.mean())


@since_format_2
@pytest.mark.parametrize("kind", ["sharded", "script"])
def test_its_sharded_checkpoint_and_that_of_a_script_give_their_recorded_metric(old, kind):
    result = getattr(old, kind)
    batch = {"x": torch.eye(4), "y": torch.ones(4)}
    if kind == "sharded":
        rows = Dataset.open(old.storage, result["dataset_uri"]).to_arrow("val").to_pandas()
        batch = {"x": torch.tensor(np.stack(rows.x)), "y": torch.tensor(rows.y.to_numpy())}

    loss = Checkpoint.open(old.storage, result["checkpoint_uri"]).load_model().loss(batch)

    assert result["metrics"] == {"val_loss": pytest.approx(loss.item(), 1e-5)}


@since_the_full_format_3
def test_its_joined_and_grouped_dataset_is_a_hit_and_a_new_day_adds_to_it(old, s3, tmp_path):
    preprocess, arguments = Preprocessor(s3, old.store.root, tmp_path), old.arguments["grouped"]
    again = preprocess(**arguments)
    day = data.points(1, first_id=6).assign(day=pd.Timestamp("2026-01-07"), shop=1)
    data.put(s3, f"{arguments['source']}/1.parquet", day)

    more = preprocess(**arguments)

    assert (again["files_processed"], again["dataset_uri"]) == (0, old.grouped["dataset_uri"])
    assert (more["files_processed"], more["files_reused"]) == (1, 1)
    assert preprocess.open(more).to_arrow("train")["last"].to_pylist() == [-1, -1, 0, 1, 2, 3, 4]


@since_the_full_format_3
def test_its_evaluated_champion_keeps_its_report_and_snapshot_through_a_pruning(old):
    prune(old.store, 0)
    champion = Alias(old.store, "scored", "production").current()

    snapshot = old.store.read(champion.snapshot_uri, "snapshot")

    assert champion.metrics == old.scored["metrics"] and old.storage.stat(champion.report_uri)
    assert set(snapshot) == {"trained_by", "evaluated_by", "prepared_by"}
    assert snapshot["trained_by"]["progress"]["curves"]["loss"][-1][0] == old.trained["step"]
    assert snapshot["prepared_by"]["data"]["rows_by_split"] == old.dataset["rows_by_split"]


def test_its_champion_predicts_for_raw_rows_whatever_their_order(old, tmp_path, recwarn):
    champion = Checkpoint.open(old.storage, Alias(old.store, "line", "production").current().checkpoint_uri)
    # The sample's model has no predict_step of its own.
    code = Environment.of(data.write_files(tmp_path / "code", {"served.py": SERVED}).parent, "code", {}).archive
    record = replace(champion.record, model="served:Served", code_uri=old.store.put_bytes("code", code.data, ".zip"))
    rows = data.points(60)
    x = torch.tensor(rows[list("abcd")].to_numpy(np.float32) - champion.state["means"])

    predicted = Checkpoint(old.storage, champion.uri, record).predictor().predict(rows[rows.columns[::-1]])

    assert predicted.prediction.tolist() == pytest.approx(champion.load_model().layers(x)[:, 0].tolist(), abs=1e-5)
    assert any("no record of the columns" in str(warning.message) for warning in recwarn) == (old.sample.name == "v1")


def test_a_checkpoint_whose_archived_code_was_changed_is_not_loaded(old, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYXLA_CACHE_DIR", str(tmp_path / "node"))
    checkpoint = Checkpoint.open(old.storage, old.trained["checkpoint_uri"])
    old.storage.write(checkpoint.metadata["code_uri"], old.storage.read(checkpoint.metadata["code_uri"]) + b" ")

    with pytest.raises(StoreError, match=r"archived code .* is damaged"):
        checkpoint.load_model()


def test_its_alias_keeps_its_history_and_moves_on(old):
    alias = Alias(old.store, "line", "production")
    first, second, third = alias.history()

    moved = alias.append(lambda history: roll_back(history, 2, hold=False))

    assert [entry.action for entry in (first, second, third)] == ["promote", "promote", "rollback"]
    assert (third.checkpoint_uri, third.hold) == (first.checkpoint_uri, True)
    assert (moved.version, moved.checkpoint_uri) == (4, old.trained["checkpoint_uri"])


def _resume(environment, code, *arguments):
    import os
    import sys
    from unittest import mock

    with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "path", [code, *sys.path]):
        return work(*arguments)


def test_a_retry_resumes_its_unfinished_run_to_the_weights_of_the_finished_one(old, s3, groups, tmp_path):
    record = from_json(Record, old.unfinished)
    error = JobFiles(old.store, record.watch.job_id).error()
    operator = recording(RayXLATrainOperator)(
        task_id="task", store=old.store.root, aws_conn_id=None, device="xla-cpu", **old.arguments["train"]
    )
    operator.store_connection.storage = old.storage
    files = files_of(operator, plan_of(operator, Environment.of(tmp_path, "code", {}), record, error))
    job, state = files.spec(), {"state": Dataset.open(old.storage, old.dataset["dataset_uri"]).state}

    (result,) = groups("ddp-1-worker")[1].run(
        _resume,
        s3.env,
        str(tmp_path / "code"),
        old.store.root,
        job.job_id,
        from_json(TrainSpec, job.params),
        job.code_uri,
        state,
    )

    assert error.message.startswith("InterruptedError")
    assert (result["run_uri"], result["resumed_from_step"]) == (old.unfinished["memo"]["run_uri"], 2)
    resumed, finished = (weights_of(old.storage, run["last_checkpoint_uri"], tmp_path) for run in (result, old.trained))
    assert result["step"] == old.trained["step"]
    if old.sample.name == "v1":
        # Format 1 shuffled in another order, so its run ends with other weights, which are about as good.
        assert resumed.keys() == finished.keys()
        assert result["metrics"]["val_loss"] < 2 * old.trained["metrics"]["val_loss"]
    else:
        # Not bit for bit, since another processor wrote the sample.
        torch.testing.assert_close(resumed, finished, atol=1e-5, rtol=0)
    assert result["progress"]["curves"]["loss"][0][0] == 1


def test_a_store_of_a_newer_format_is_refused_and_left_as_it_is(old, s3, tmp_path):
    def newer(document):
        return json.dumps({**json.loads(document), "format_version": FORMAT_VERSION + 1}).encode()

    for entry in old.storage.list(f"{old.store.root}/"):
        if entry.uri.endswith(".json") and entry.size:
            old.storage.write(entry.uri, newer(old.storage.read(entry.uri)))
    with zipfile.ZipFile(tmp_path / "newer.state", "w") as archive:
        archive.writestr("state.json", '{"format": "rayxla.state", "format_version": 3}')

    def documents():
        return {
            (entry.uri, entry.etag) for entry in old.storage.list(f"{old.store.root}/") if "/used/" not in entry.uri
        }

    before = documents()
    for use in (
        lambda: Dataset.open(old.storage, old.dataset["dataset_uri"]),
        lambda: Dataset(old.store, "", SimpleNamespace(state_uri=str(tmp_path / "newer.state"))).state,
        lambda: Checkpoint.open(old.storage, old.trained["checkpoint_uri"]),
        lambda: list(Run(old.store, old.unfinished["memo"]["run_uri"]).checkpoints()),
        lambda: Alias(old.store, "line", "production").append(lambda history: roll_back(history, 2, hold=False)),
        lambda: Preprocessor(s3, old.store.root, tmp_path)(**old.arguments["preprocess"]),
        lambda: prune(old.store, older_than=0),
    ):
        with pytest.raises(NewerFormatError, match=r"has format version \d+, .* Upgrade airflow-provider-rayxla"):
            use()
    assert documents() == before
