"""The background thread that uploads checkpoints."""

import threading

import pytest

from airflow_provider_rayxla.checkpoints import publishing
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import JobStoppedError, StoreError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import metadata
from tests.support.waiting import wait_for


def steps(run):
    return sorted(checkpoint.metadata["step"] for checkpoint in run.checkpoints())


class Uploads(Storage):
    """A real store, whose uploads can be held back or made to fail."""

    def __init__(self):
        super().__init__()
        self.allowed, self.failures, self.started = threading.Event(), 0, 0
        self.allowed.set()

    def upload(self, path, uri):
        self.started += 1
        super().upload(path, uri)
        self.allowed.wait()
        if self.failures:
            self.failures -= 1
            raise StoreError("the store is away")


@pytest.fixture
def writing(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "_UPLOAD_PAUSES", (0, 0))
    run = Run(Store(Uploads(), str(tmp_path)), f"{tmp_path}/runs/r")
    spec = TrainSpec(run.uri, Shape("cpu"), ModelSpec("m:M"), 0)
    attempt = run.claim_attempt("job")
    return publishing.Publisher(run, attempt, spec, metadata, [], lambda: None, lambda _: None, lambda _: None)


def pending(step):
    return publishing.Pending({"state_dict": {}}, [], step, 0, True, True, False, {})


def test_saving_goes_on_in_the_background_with_a_bounded_queue_and_shows_only_what_is_whole(writing):
    storage = writing.run.store.storage
    storage.allowed.clear()

    for step in (1, 2):
        writing.submit(pending(step))
    wait_for(lambda: storage.started, "the first upload")

    assert writing._queue.full() and steps(writing.run) == []
    storage.allowed.set()
    writing.close()
    assert steps(writing.run) == [1, 2]


def test_a_failed_upload_is_retried_and_then_fails_the_run(writing):
    writing.run.store.storage.failures = 2
    writing.submit(pending(1))
    writing.close()

    writing.run.store.storage.failures = 3
    writing.submit(pending(2))
    with pytest.raises(StoreError, match="away"):
        writing.close()
    assert steps(writing.run) == [1]


def test_a_superseded_attempt_cannot_write(writing):
    assert writing.run.claim_attempt("next job") == 2

    writing.submit(pending(1))

    with pytest.raises(JobStoppedError, match="taken over"):
        writing.close()
    assert list(writing.run.store.storage.list(f"{writing.run.uri}/checkpoints/")) == []
