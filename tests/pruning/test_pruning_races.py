"""A pruning beside preprocessing, training and promotion. A seed decides who goes next at every store operation."""

import os
import random
import shutil
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla import RayXLATrainOperator
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.pins import model_needs
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.pruning import removal
from airflow_provider_rayxla.store import usage
from airflow_provider_rayxla.store.backends import storage as storages
from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import promote, publish
from tests.support.data import points, write_files
from tests.support.planning import files_of, plan_of, recording

CODE = """
def fit(rows):
    return {"shift": 1}

def encode(frame, state):
    return frame + state["shift"]

class Model: ...
"""


class Turns(storages.Storage):
    """Of the threads that `play` starts, one runs at a time, and may hand over before any request."""

    players = ()

    def backend(self, uri):
        if threading.current_thread() in self.players and self.chance.random() < self.restless:
            self._hand_over()
            threading.current_thread().turn.acquire()
        return super().backend(uri)

    def _hand_over(self):
        self.chance.choice(self.players).turn.release()

    def play(self, seed, *actions):
        self.chance, errors = random.Random(seed), []
        self.restless = self.chance.choice([0.03, 0.1, 0.5])

        def act(action):
            threading.current_thread().turn.acquire()
            try:
                action()
            except BaseException as error:
                errors.append(error)
            self.players.remove(threading.current_thread())
            if self.players:
                self._hand_over()

        self.players = [threading.Thread(target=act, args=[action], daemon=True) for action in actions]
        for thread in (threads := list(self.players)):
            thread.turn = threading.Semaphore(0)
            thread.start()
        self._hand_over()
        for thread in threads:
            thread.join()
        for error in errors:
            raise error


class Site:
    """A store in which everything is old enough to go."""

    def __init__(self, preprocess, folder):
        self.preprocess, self.folder = preprocess, folder
        self.store = Store(Turns(), str(folder / "store"))
        preprocess.storage, preprocess.defaults["store"] = self.store.storage, self.store.root
        write_files(folder, {"code/t.py": CODE, **{f"{n}.csv": points(4, n).to_csv(index=False) for n in range(3)}})
        self.old_dataset = self.dataset(2)
        self.old_checkpoint = self.train(self.old_dataset)
        for path in Path(self.store.root).rglob("*"):
            os.utime(path, (0, 0))
        shutil.copytree(self.store.root, folder / "template")

    def reset(self):
        shutil.rmtree(self.store.root)
        shutil.copytree(self.folder / "template", self.store.root)

    def dataset(self, days):
        source = {"train": "0.csv", **({"val": [f"{day}.csv" for day in range(1, days)]} if days > 1 else {})}
        return self.preprocess(source=source, transform="t:encode", fit="t:fit")

    def train(self, dataset):
        """The operator's own planning, and the checkpoint that its job would write."""
        given = {"model": "t:Model", "device": "cpu", "dataset": dataset, "global_batch_size": 2}
        operator = recording(RayXLATrainOperator)(task_id="train", **given, **self.preprocess.defaults)
        operator.store_connection.storage = self.store.storage
        job = files_of(operator, plan_of(operator, operator.read_environment(self.folder, "code", {})))
        spec, record = from_json(TrainSpec, job.spec().params), self.preprocess.open(dataset).record
        needs = {"code_uri": job.spec().code_uri, "state_uri": record.state_uri, "recipe": record.recipe}
        assert len(self.preprocess.frame(dataset)) == 4
        uri = publish(self.store, Run(self.store, spec.run_uri).checkpoint_uri(1, 1, 1), **needs)
        job.write_result(uri)
        return uri

    def assert_opens(self, datasets, checkpoints):
        promoted = [entry.checkpoint_uri for alias in Alias.all(self.store) for entry in alias.history()]
        for uri in (*checkpoints, *promoted):
            checkpoint = Checkpoint.open(self.store.storage, uri)
            assert checkpoint.state == {"shift": 1}
            assert all(Path(need).exists() for need in model_needs(checkpoint.metadata) if need.startswith("/"))
        for dataset in map(self.preprocess.open, datasets):
            assert all(len(dataset.to_arrow(split)) == dataset.rows(split) for split in dataset.splits)
            assert dataset.state == {"shift": 1}
            assert Path(dataset.record.recipe.preparation.transform.code_uri).exists()


def play(site, seed):
    datasets, checkpoints, chance = [], [], random.Random(seed)

    def preprocess():
        # A hit, a dataset from old parts alone, or one with a new file. A task that fails has its retry.
        days = chance.choice([2, 1, 3])
        try:
            datasets.append(site.dataset(days))
        except StoreError:
            datasets.append(site.dataset(days))

    def train():
        with suppress(ConfigurationError):
            checkpoints.append(site.train(site.old_dataset))
            promote(site.store, checkpoints[-1], "staging")

    def promote_the_old_one():
        with suppress(ConfigurationError):
            promote(site.store, site.old_checkpoint)

    site.reset()
    tasks = chance.sample([preprocess, train, promote_the_old_one], chance.choice([1, 1, 3]))
    site.store.storage.play(seed, lambda: removal.prune(site.store, 86400), *tasks)
    site.assert_opens(datasets, checkpoints)
    return Path(site.old_checkpoint).exists(), Path(site.old_dataset["dataset_uri"]).exists()


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_all_that_is_published_opens(preprocess, tmp_path, monkeypatch, seeds):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)
    monkeypatch.setattr(usage, "_POLL_SECONDS", 0)
    monkeypatch.setattr(storages, "ThreadPoolExecutor", lambda threads: nullcontext(SimpleNamespace(map=map)))
    site, outcomes = Site(preprocess, tmp_path), set()

    for seed in seeds:
        try:
            outcomes.add(play(site, seed))
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise

    assert len(outcomes) == 4, "the pruning must both win and lose each race"
