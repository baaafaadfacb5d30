"""From training through evaluation to promotion, with the workers' own code."""

import numpy as np
import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import ConfigurationError
from tests.support import loop as loop_of_tasks
from tests.support.data import write_files
from tests.support.datasets import make_dataset
from tests.support.ranks import RankError
from tests.user_code.scored_models import TARGETS

ROWS = {"y": np.array(TARGETS, np.float32)}
ONE_EPOCH = {"trainer_kwargs": {"max_epochs": 1}}


class Loop(loop_of_tasks.Loop):
    def __init__(self, groups, trainings, folder):
        super().__init__(groups, folder)
        self.trainings, self.dataset = trainings, make_dataset(self.root, train=ROWS, val=ROWS).uri

    def train(self, value, batch, shape="cpu-1-worker", **datamodule):
        data = {"dataset_uri": self.dataset, "global_batch_size": batch}
        if datamodule:
            data = {"datamodule": "scored_models:Targets", "datamodule_kwargs": {"batch_size": batch, **datamodule}}
        return self.trainings(shape, **data, **ONE_EPOCH)("scored_models:Constant", model_kwargs={"value": value})

    def evaluate(self, trained, shape="cpu-1-worker", **arguments):
        return super().evaluate(trained, shape, **{"dataset": trained["dataset_uri"], "split": "val", **arguments})

    def promote(self, candidate, metric="rmse", **arguments):
        """These few rows show no gain with confidence."""
        return super().promote(candidate, metric, **{"confidence": None, **arguments})


@pytest.fixture
def loop(groups, trainings, tmp_path):
    return Loop(groups, trainings, tmp_path)


def test_models_that_trained_at_other_batch_sizes_are_evaluated_on_the_same_batches(loop):
    zero, one = loop.train(0, batch=2), loop.train(1, batch=8)
    worse, better = loop.evaluate(zero), loop.evaluate(one)
    loop.promote(better)

    assert [worse["metrics"]["rmse"], better["metrics"]["rmse"]] == pytest.approx([8**0.5, 7**0.5])
    with pytest.raises(AirflowSkipException, match="not better"):
        loop.promote(worse, baseline=better)
    with pytest.raises(AirflowSkipException, match="not better"):
        loop.promote(loop.evaluate(zero, "cpu-2-workers"), baseline=better)
    for other in (loop.evaluate(zero, global_batch_size=2), zero):
        for baseline in (better, None):
            with pytest.raises(ConfigurationError, match=r"different batches.*the same global_batch"):
                loop.promote(other, baseline=baseline)


def test_a_datamodule_of_the_evaluation_reads_its_own_files_by_relative_paths(loop):
    code = """
import pathlib, scored_models
class FromFile(scored_models.Targets):
    def __init__(self):
        super().__init__(8, float(pathlib.Path("last.txt").read_text()))
"""
    write_files(loop.folder / "today", {"held_out.py": code, "last.txt": "4"})

    result = loop.evaluate(loop.train(0, batch=8, last=8.0), working_dir="today", datamodule="held_out:FromFile")

    assert result["metrics"]["rmse"] == pytest.approx(2**0.5)


def test_a_sweep_over_the_batch_size_is_decided_only_by_a_metric_that_does_not_depend_on_it(loop):
    sweep = [loop.train(0, batch=2), loop.train(1, batch=8)]

    for metric in ("rmse", "averaged_rmse"):
        with pytest.raises(ConfigurationError, match="different batches"):
            loop.promote(sweep, metric)
    with pytest.raises(ConfigurationError, match="logged in training"):
        loop.promote(sweep, "train_loss")
    assert loop.promote(sweep, "off")["checkpoint_uri"] == sweep[1]["checkpoint_uri"]


@pytest.mark.parametrize("shape", ["cpu-1-worker", "ddp-2-workers", "fsdp-4-devices"])
def test_datamodules_are_compared_by_the_batches_that_they_give(loop, shape):
    zero, one = loop.train(0, 2, shape, last=8.0), loop.train(1, 4, shape, last=8.0)
    champion, same_size = loop.evaluate(zero, shape), {"shape": shape, "global_batch_size": 16}
    loop.promote(champion)
    baseline, easier = loop.evaluate(zero, **same_size), {"datamodule_kwargs": {"last": 1.0}}

    with pytest.raises(ConfigurationError, match="different batches"):
        loop.promote(loop.evaluate(one, shape), baseline=champion)
    with pytest.raises(ConfigurationError, match="other tensors"):
        loop.promote(loop.evaluate(one, **same_size, **easier), baseline=baseline)
    assert loop.promote(loop.evaluate(one, **same_size), baseline=baseline)["version"] == 2


def checkpointing(**arguments):
    return {"max_epochs": 3, "callbacks": [{"class_path": "ModelCheckpoint", "init_args": arguments}]}


@pytest.fixture
def peaking(loop):
    defaults = {"dataset_uri": loop.dataset, "global_batch_size": 8, "trainer_kwargs": {"max_epochs": 3}}
    return loop.trainings("cpu-1-worker", **defaults)


@pytest.mark.parametrize(
    ("options", "epoch"),
    [
        ({"monitor": "val_auc"}, 1),
        ({"monitor": "fit"}, 1),
        ({"monitor": "fit", "trainer_kwargs": {"max_epochs": 3, "num_sanity_val_steps": 0}}, 1),
        ({"monitor": "quality", "metric_mode": "max"}, 1),
        ({"monitor": "val_auc", "metric_mode": "min"}, 2),
        ({"trainer_kwargs": checkpointing(monitor="quality", mode="max")}, 1),
        ({"monitor": "quality", "trainer_kwargs": checkpointing(monitor="quality", mode="min")}, 2),
    ],
)
def test_the_best_checkpoint_is_picked_in_the_direction_that_is_known(peaking, loop, options, epoch):
    result = peaking("scored_models:Peaking", **options)

    record = open_checkpoint(result).record
    assert (result["epoch"], record.metric_mode) == (epoch, "max" if epoch == 1 else "min")
    if record.monitor != "val_auc":
        with pytest.raises(AirflowSkipException, match="threshold"):
            loop.promote(result, record.monitor, threshold=5 if epoch == 1 else -5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"monitor": "quality"}, "metric_mode='min' or"),
        ({"monitor": "quality", "trainer_kwargs": checkpointing(monitor="quality")}, "metric_mode='min' or"),
        ({"trainer_kwargs": checkpointing(monitor="val_auc")}, "its name says that the max"),
        ({"trainer_kwargs": checkpointing(monitor="fit")}, "torchmetrics says that the max"),
    ],
)
def test_a_monitor_whose_direction_is_in_doubt_fails_before_the_first_step(peaking, options, words):
    with pytest.raises(RankError, match=words):
        peaking("scored_models:Peaking", run="r", checkpoint_steps=1, **options)

    assert not list(peaking.run("r").checkpoints())


def test_a_monitor_that_no_checkpoint_has_fails(peaking):
    with pytest.raises(RankError, match="monitor is 'val_auc', but"):
        peaking("scored_models:Peaking", monitor="val_auc", global_batch_size=2, trainer_kwargs={"max_steps": 2})


@pytest.mark.parametrize(("monitor", "first_mode"), [("fit", None), ("quality", "max")])
def test_a_resumed_run_keeps_its_direction(peaking, monitor, first_mode):
    options = {"run": "r", "monitor": monitor, "keep_checkpoints": 1}
    peaking("scored_models:Peaking", **options, metric_mode=first_mode, trainer_kwargs={"max_epochs": 2})

    assert peaking("scored_models:Peaking", **options)["epoch"] == 1
