"""What the training operator decides before any job: refusals, and whether a run resumes."""

from pathlib import Path

import numpy as np
import pytest

from airflow_provider_rayxla import RayXLATrainOperator
from airflow_provider_rayxla.checkpoints.runs import FinishedRuns
from airflow_provider_rayxla.errors import ConfigurationError, DivergedError, StallError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.protocol.task import Record
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules, promote
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import publish
from tests.support.datasets import make_dataset
from tests.support.planning import files_of, logged, plan_of, recording
from tests.user_code import models


class Tries:
    """Successive tries of one task instance. Each gives the spec that its job would get."""

    def __init__(self, root):
        self.store = Store(Storage(), str(root))
        self.record, self.files = Record(0), None
        self.defaults = {
            "dataset": self.dataset(),
            "model": "models:Regression",
            "device": "xla-cpu",
            "global_batch_size": 4,
        }

    def dataset(self, rows=8, state="a"):
        return make_dataset(
            self.store.root, state_uri=self.store.uri("states", state), train={"x": np.arange(rows)}
        ).uri

    def checkpoint(self, name, state):
        uri = self.store.uri("runs", "old", name)
        return publish(self.store, uri, state_uri=self.store.uri("states", state))

    def __call__(self, start_over=False, **arguments):
        operator = recording(RayXLATrainOperator)(
            task_id="t", store=self.store.root, aws_conn_id=None, **{**self.defaults, **arguments}
        )
        self.record.returned, environment = start_over, Environment.of(Path(models.__file__).parent, ".", {})
        plan = plan_of(operator, environment, self.record, self.files and self.files.error())
        if plan.ready is None:
            self.files, self.record.memo = files_of(operator, plan), plan.memo
        self.log = logged(operator)
        return plan.ready or self.files.spec().params


@pytest.fixture
def tries(tmp_path):
    return Tries(tmp_path)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"model": "models:Observed"}, "the model changed"),
        ({"model_kwargs": {"lr": 1}}, "the model's arguments changed"),
        ({"model_kwargs": {"scale": np.ones(4)}}, "the model's arguments changed"),
        ({"global_batch_size": 8}, "the batch size changed"),
        ({"trainer_kwargs": {"accumulate_grad_batches": 2}}, "accumulation changed"),
        ({"trainer_kwargs": {"precision": "bf16-mixed"}}, "the precision changed"),
        ({"seed": "1"}, "the seed changed"),
        ({"resume_on_retry": False}, "resume_on_retry=False"),
        ({"start_over": True}, "returned its result"),
        (lambda tries: {"dataset": tries.dataset(rows=9)}, "the data changed"),
        (lambda tries: {"warm_start": tries.checkpoint("a.ckpt", "a")}, "the starting checkpoint changed"),
        (lambda tries: tries.files.write_error(DivergedError("")) or {}, "the loss diverged"),
    ],
)
def test_training_starts_clean_and_says_why(tries, change, why):
    first = tries()

    second = tries(**(change(tries) if callable(change) else change))

    assert second["run_uri"] != first["run_uri"]
    assert why in tries.log


def test_training_resumes_when_only_the_hardware_or_the_length_changed(tries):
    first = tries()
    tries.files.write_error(StallError(""))

    second = tries(
        num_workers=2,
        device="cpu",
        trainer_kwargs={"max_epochs": 9, "precision": "32-true"},
        checkpoint_every="0:05:00",
    )

    assert second["run_uri"] == first["run_uri"]
    assert (second["checkpoint_steps"], second["checkpoint_seconds"]) == (None, 300)


def test_warm_start_under_another_fitted_state_is_refused_unless_allowed(tries):
    other = tries.checkpoint("b.ckpt", "b")

    with pytest.raises(ConfigurationError, match="another fitted state"):
        tries(warm_start={"checkpoint_uri": other})
    assert tries(warm_start=other, allow_state_change=True)["warm_start"] == other


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"global_batch_size": None}, "global_batch_size is needed"),
        ({"num_workers": 3}, "does not divide"),
        ({"datamodule": "models:Points"}, "global_batch_size would have no effect"),
        ({"trainer_kwargs": {"devices": 2}}, "devices_per_worker="),
        ({"trainer_kwargs": {"precision": "16-mixed"}}, "does not run on XLA"),
        ({"device": "tpu", "num_workers": 2}, "topology"),
        ({"dataset": {"checkpoint_uri": "x"}}, "without a dataset_uri"),
        ({"warm_start": "/nowhere.ckpt"}, "no checkpoint at"),
        ({"object_args": {"scale": "absent.npy"}}, "no file there"),
    ],
)
def test_what_cannot_work_is_refused_before_any_job(tries, arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        tries(**arguments)


def test_a_missing_alias_is_a_cold_start_and_stays_pinned_across_retries(tries):
    first = tries(warm_start="m@production")
    assert first["warm_start"] is None and "this is a cold start" in tries.log
    promoted = Measured(tries.checkpoint("a.ckpt", "a"), {"loss": 1}, "d", "val")
    Alias(tries.store, "m", "production").append(lambda history: promote(history, promoted, None, Rules("loss"))[0])

    assert tries(warm_start="m@production")["run_uri"] == first["run_uri"]
    tries.record.pins.clear()
    assert tries(warm_start="m@production")["warm_start"] == promoted.checkpoint_uri
    with pytest.raises(ConfigurationError, match="Did you mean 'm@production'"):
        tries(resume_from="m@prod")


def test_skip_if_unchanged_needs_the_same_data_and_arguments_and_the_checkpoint(tries):
    spec, uri = tries(), tries.checkpoint("a.ckpt", "a")
    result = TrainResult(uri, uri, {}, 0, 1, None, spec["run_uri"], None)
    FinishedRuns(tries.store).add(spec["reuse_key"], result)

    assert tries(skip_if_unchanged=True) == result
    assert result not in (
        tries(),
        tries(skip_if_unchanged=True, seed=1),
        tries(skip_if_unchanged=True, dataset=tries.dataset(9)),
    )
    tries.store.storage.delete([uri])
    assert tries(skip_if_unchanged=True) != result
    with pytest.raises(ConfigurationError, match="needs a dataset"):
        tries(skip_if_unchanged=True, dataset=None, global_batch_size=None)


def test_a_stock_starting_checkpoint_that_was_overwritten_is_another_one(tries, tmp_path):
    path = tmp_path / "latest.ckpt"
    path.write_text("old")
    first = tries(warm_start=str(path))
    path.write_text("newer")

    second = tries(warm_start=str(path))

    assert second["run_uri"] != first["run_uri"] and second["reuse_key"] != first["reuse_key"]


SCRIPT = {"model": None, "dataset": None, "global_batch_size": None, "script": ["project/train.py"]}


@pytest.mark.parametrize(
    "script",
    [
        ["./project/train.py", "--lr", 0.1, "a b"],
        "project/train.py --lr 0.1 'a b'",
        "['project/train.py', '--lr', 0.1, 'a b']",
    ],
)
def test_a_script_is_a_list_a_command_line_or_a_rendered_list_and_other_arguments_start_clean(tries, script):
    first = tries(**{**SCRIPT, "script": script})
    assert first["model"]["script"] == ["project/train.py", "--lr", "0.1", "a b"]

    assert tries(**{**SCRIPT, "script": script}, trainer_kwargs={"max_epochs": 9})["run_uri"] == first["run_uri"]
    assert tries(**SCRIPT)["run_uri"] != first["run_uri"]
    assert "the script's arguments changed" in tries.log


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"script": None}, "model is not set.*script="),
        ({"model": "models:Regression"}, "script and model are both given"),
        ({"global_batch_size": 8}, "script and global_batch_size are both given"),
        ({"script": ["project/trian.py"]}, "no file in working_dir. Did you mean 'project/train.py'"),
        ({"script": ["python", "project/train.py"]}, "Leave out the launcher"),
        ({"script": []}, "must be a file and its arguments"),
        ({"script": ["project/train.py", {"dataset_uri": "x"}]}, "write {dataset} or {name} in an argument"),
        ({"script": ["project/train.py", "--data={dataset}"]}, "the task has no dataset="),
        ({"object_args": {"table": __file__}}, "would not get 'table'"),
        (lambda tries: {"dataset": tries.dataset()}, "would not get 'dataset'"),
    ],
)
def test_a_script_that_cannot_work_is_refused_before_any_job(tries, change, words):
    with pytest.raises(ConfigurationError, match=words):
        tries(**{**SCRIPT, **(change(tries) if callable(change) else change)})


def test_collate_workers_ask_ray_for_their_cpus_unless_the_task_does_and_keep_the_run(tries):
    given = {"collate": "resumable:jitter"}
    unset = tries(**given)

    four, own = tries(**given, collate_workers="4"), tries(**given, collate_workers=4, resources_per_worker={"CPU": 2})

    assert [one["shape"]["resources_per_worker"] for one in (unset, four, own)] == [{}, {"CPU": 4}, {"CPU": 2}]
    assert four["run_uri"] == unset["run_uri"] != tries(**given, sample_weight="x")["run_uri"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sample_weight": "xx"}, "Did you mean 'x'"),
        ({"sample_weight": "x", "shuffle": False}, "contradicts shuffle=False"),
        ({"sample_weight": "x", "dataset": None, "global_batch_size": None}, "sample_weight would have no effect"),
        ({"collate_workers": 0}, "at least 1"),
    ],
)
def test_weights_and_workers_that_cannot_work_are_refused(tries, given, words):
    with pytest.raises(ConfigurationError, match=words):
        tries(**given)


@pytest.mark.parametrize(
    ("monitor", "picked_by", "given", "reused"),
    [
        ("val_loss", "min", None, True),
        ("val_auc", "min", None, False),
        ("score", "min", None, False),
        ("score", "min", "min", True),
        ("val_auc", "max", None, True),
        ("val_auc", "max", "min", False),
    ],
)
def test_skip_if_unchanged_returns_no_run_that_picked_its_best_wrongly(tries, monitor, picked_by, given, reused):
    spec = tries(monitor=monitor)
    uri = publish(tries.store, tries.store.uri("runs", "old", "a.ckpt"), monitor=monitor, metric_mode=picked_by)
    result = TrainResult(uri, uri, {}, 0, 1, None, spec["run_uri"], None)
    FinishedRuns(tries.store).add(spec["reuse_key"], result)

    assert (tries(monitor=monitor, metric_mode=given, skip_if_unchanged=True) == result) == reused
