import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints import checkpoint_publisher
from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import ConfigurationError, JobStoppedError, StoreError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import metadata
from tests.support.ranks import RankError
from tests.support.waiting import wait_for
from tests.user_code import models


def steps(run):
    return sorted(checkpoint.metadata["step"] for checkpoint in run.checkpoints())


def test_after_fsdp_the_file_is_ordinary_and_its_metadata_needs_no_torch(trainings):
    result = trainings("fsdp-4-devices")("models:Regression", model_kwargs={"hidden": 12})

    content = torch.load(result["checkpoint_uri"], weights_only=True)
    assert list(content["state_dict"]) == list(models.Regression().state_dict())
    assert content["optimizer_states"][0]["state"][0]["momentum_buffer"].shape == (12, 4)
    assert models.Regression.load_from_checkpoint(result["checkpoint_uri"]).hparams.hidden == 12
    metadata = open_checkpoint(result).metadata
    wanted = {key: result[key] for key in ("metrics", "step", "epoch", "dataset_uri")}
    assert metadata.items() >= {**wanted, "model": "models:Regression", "model_kwargs": {"hidden": 12}}.items()
    assert (metadata["versions"]["torch"], metadata["airflow"]["run_id"]) == (torch.__version__.split("+")[0], "r")
    script = (
        f"import sys, airflow_provider_rayxla as p; p.open_checkpoint({result['checkpoint_uri']!r}).metadata['sha256']"
    )
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert not {{'torch', 'airflow'}} & set(sys.modules)"], check=True
    )


def test_the_best_the_latest_two_and_the_latest_epochs_end_are_kept_and_nan_is_never_best(trainings):
    train = trainings("cpu-2-workers", monitor="score", metric_mode="min", keep_checkpoints=1, checkpoint_steps=1)

    result = train(
        "odd_models:Scripted",
        run="r",
        model_kwargs={"scores": [None, 2, 1, 3, None, 4]},
        trainer_kwargs={"max_epochs": 3, "val_check_interval": 6},
    )

    assert (result["step"], result["metrics"]) == (18, {"score": 1})
    assert steps(train.run("r")) == [18, 35, 36]
    assert len(list(Path(result["checkpoint_uri"]).parent.iterdir())) == 6
    assert open_checkpoint(result["last_checkpoint_uri"]).metadata["metrics"] == {"score": 4}


def test_checkpoints_by_time_and_a_mistyped_monitor(trainings):
    train = trainings("cpu-2-workers", keep_checkpoints=99)
    train("models:Regression", run="r", checkpoint_seconds=1e-6)

    assert steps(train.run("r")) == list(range(1, 25))
    with pytest.raises(RankError, match="Did you mean 'val_loss'"):
        train("models:Regression", monitor="valloss")


@pytest.mark.parametrize("weights_too", [True, False])
def test_a_loss_that_stays_non_finite_fails_and_such_weights_are_never_saved(trainings, weights_too):
    train = trainings("ddp-1-worker", trainer_kwargs={"max_epochs": 5})

    with pytest.raises(RankError, match="DivergedError: Training diverged"):
        train("odd_models:Diverging", run="r", model_kwargs={"weights_too": weights_too})

    saved = [torch.load(checkpoint.uri)["state_dict"] for checkpoint in train.run("r").checkpoints()]
    assert saved and all(tensor.isfinite().all() for weights in saved for tensor in weights.values())


@pytest.mark.parametrize("shape", ["ddp-1-worker", "ddp-2-workers"])
def test_state_that_cannot_be_saved_fails_before_the_first_step(trainings, shape):
    with pytest.raises(RankError, match=r"ConfigurationError: .*\['kind'\].*Kind"):
        trainings(shape)("odd_models:Unsavable")


def test_metrics_are_plain_numbers():
    given = {"a": torch.tensor([0.5]), "b": torch.tensor(float("nan")), "c": float("inf"), "d": 2}

    assert plain_metrics(given) == {"a": 0.5, "b": None, "c": None, "d": 2}
    with pytest.raises(ConfigurationError, match=r"'per_class' is a Tensor of shape \(3,\)"):
        plain_metrics({"per_class": torch.zeros(3)})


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
    monkeypatch.setattr(checkpoint_publisher, "_UPLOAD_PAUSES", (0, 0))
    run = Run(Store(Uploads(), str(tmp_path)), f"{tmp_path}/runs/r")
    spec = TrainSpec(run.uri, Shape("cpu"), ModelSpec("m:M"), 0)
    attempt = run.claim_attempt("job")
    return checkpoint_publisher.Publisher(
        run, attempt, spec, metadata(), [], lambda: None, lambda _: None, lambda _: None
    )


def pending(step):
    return checkpoint_publisher.Pending({"state_dict": {}}, [], step, 0, True, True, False, {})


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
