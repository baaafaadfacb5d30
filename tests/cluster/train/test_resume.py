"""An interrupted run ends with exactly the model of an undisturbed one. Real kills are in tests/operators."""

import json
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

from airflow_provider_rayxla.checkpoints.reading import read_checkpoint
from airflow_provider_rayxla.cluster.feed.shard_cache import LIMIT_VARIABLE
from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.ranks import RankError, set_variable
from tests.support.training import assert_identical, weights
from tests.user_code import models
from tests.user_code.features import encode

MODEL = "resumable:Sensitive"
SIX_STEPS_AN_EPOCH = {"max_epochs": 3, "accumulate_grad_batches": 2}


@pytest.fixture
def interrupt(tmp_path):
    def at(train, step, **options):
        trap = tmp_path / "trap"
        trap.write_text(f"{step} raise")
        with pytest.raises(RankError, match="InterruptedError"):
            train(MODEL, run="disturbed", model_kwargs={"trap": str(trap)}, **options)

    return at


@pytest.mark.parametrize("shape", ["ddp-2-workers", "fsdp-4-devices", "cpu-2-workers"])
def test_interruptions_in_mid_epoch_and_at_an_epochs_end_change_no_bit(trainings, interrupt, shape):
    train = trainings(shape, trainer_kwargs=SIX_STEPS_AN_EPOCH, checkpoint_steps=2, collate="resumable:jitter")
    # Saved at other moments too, since a save must not disturb a run either.
    undisturbed = train(MODEL, checkpoint_steps=None)

    for step in (3, 7, 13, 17):
        interrupt(train, step)
    resumed = train(MODEL, run="disturbed")

    assert (resumed["resumed_from_step"], resumed["step"], resumed["epoch"]) == (16, 18, 2)
    assert_identical(weights(resumed), weights(undisturbed))
    assert resumed["metrics"] == pytest.approx(undisturbed["metrics"], rel=1e-6)
    assert sorted({step for step, _ in resumed["progress"]["curves"]["loss"]}) == list(range(19))
    assert resumed["progress"]["marks"]["resumes"] == [2, 6, 12, 16]


@pytest.mark.parametrize(
    "limits",
    [
        {"max_steps": 30},
        {"max_epochs": 3, "val_check_interval": 4},
        {"max_epochs": 3, "callbacks": [{"class_path": "resumable.LoadedLate"}]},
    ],
    ids=str,
)
def test_a_limit_in_steps_validation_in_mid_epoch_and_a_late_load_resume_exactly_too(trainings, interrupt, limits):
    train = trainings("cpu-2-workers", trainer_kwargs=limits, checkpoint_steps=4)

    for step in (5, 13, 21):
        interrupt(train, step)

    assert_identical(weights(train(MODEL, run="disturbed")), weights(train(MODEL)))


@pytest.mark.parametrize(("stateful", "resumed_from"), [(False, 12), (True, 20)])
def test_a_datamodule_resumes_exactly_from_an_epochs_end_or_in_mid_epoch_if_stateful(
    trainings, interrupt, stateful, resumed_from
):
    data = {"datamodule": "resumable:Shuffled", "datamodule_kwargs": {"stateful": stateful}}
    train = trainings("ddp-2-workers", **data, trainer_kwargs={"max_epochs": 3}, checkpoint_steps=5)

    for step in (14, 22):
        interrupt(train, step)
    resumed = train(MODEL, run="disturbed")

    assert resumed["resumed_from_step"] == resumed_from
    assert_identical(weights(resumed), weights(train(MODEL)))


def test_other_workers_and_edited_code_continue_from_the_same_step_and_say_so(trainings, interrupt):
    interrupt(trainings("fsdp-4-devices", checkpoint_steps=5), 17)
    train = trainings("ddp-2-workers")

    resumed = train(MODEL, run="disturbed", code_uri=train.archive(Path(models.__file__).parent))

    assert (resumed["resumed_from_step"], resumed["step"]) == (15, 24)
    assert "from the same weights and step, but the random numbers differ" in resumed["said"]
    assert "WARNING: The code in working_dir changed" in resumed["said"]


def test_a_damaged_latest_checkpoint_falls_back_to_the_one_before_loudly(trainings, trained, interrupt):
    train = trainings("cpu-2-workers", checkpoint_steps=5)
    interrupt(train, 22)
    latest = Path(next(train.run("disturbed").checkpoints()).uri)
    latest.write_bytes(latest.read_bytes()[:-1] + b"!")

    resumed = train(MODEL, run="disturbed")

    assert f"WARNING: The checkpoint {latest} is damaged" in resumed["said"]
    assert resumed["resumed_from_step"] == 15
    assert_identical(weights(resumed), weights(trained("cpu-2-workers", MODEL)))


def test_a_run_that_recorded_no_order_of_rows_as_in_format_1_finishes_and_says_so(trainings, interrupt):
    train = trainings("cpu-2-workers", checkpoint_steps=5)
    interrupt(train, 17)
    path = Path(next(train.run("disturbed").checkpoints()).uri + ".json")
    document = json.loads(path.read_text())
    del document["mixing"]
    path.write_text(json.dumps(document))

    resumed = train(MODEL, run="disturbed")

    assert (resumed["resumed_from_step"], resumed["step"]) == (15, 24)
    assert "The rest of this epoch may repeat some rows and miss others" in resumed["said"]
    assert next(train.run("disturbed").checkpoints()).record.mixing is not None


@pytest.mark.parametrize(
    "callbacks",
    [[], [{"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "min_delta": 99, "patience": 1}}]],
)
def test_a_run_that_had_finished_trains_no_further(trainings, callbacks):
    train = trainings("cpu-2-workers", trainer_kwargs={"max_epochs": 3, "callbacks": callbacks})
    first = train(MODEL, run="one")

    again = train(MODEL, run="one")

    assert first["step"] == (24 if callbacks else 36)
    assert again["last_checkpoint_uri"] == first["last_checkpoint_uri"]


def test_resume_from_continues_the_full_state_and_the_runs_own_checkpoint_wins(trainings, trained, interrupt):
    train = trainings("cpu-2-workers", checkpoint_steps=5)
    start = train(MODEL, trainer_kwargs={"max_epochs": 1})["checkpoint_uri"]
    interrupt(train, 21, resume_from=start)

    resumed = train(MODEL, run="disturbed", resume_from=start)

    assert resumed["resumed_from_step"] == 20
    assert_identical(weights(resumed), weights(trained("cpu-2-workers", MODEL)))
    with pytest.raises(RankError, match="took no step from step 12"):
        train(MODEL, resume_from=start, trainer_kwargs={"max_epochs": 1})


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def stock_checkpoint(tmp_path):
    """From stock Lightning, with an object among its hyperparameters that would act if it were unpickled."""
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(models.Regression(), datamodule=models.Points())
    trainer.save_checkpoint(tmp_path / "stock.ckpt")
    content = torch.load(tmp_path / "stock.ckpt")
    content["hyper_parameters"]["odd"] = Bomb(tmp_path / "unpickled")
    torch.save(content, tmp_path / "stock.ckpt")
    yield str(tmp_path / "stock.ckpt")
    assert not (tmp_path / "unpickled").exists()


def test_resume_from_accepts_a_stock_checkpoint(trainings, stock_checkpoint):
    result = trainings("ddp-2-workers")("models:Regression", resume_from=stock_checkpoint)

    assert (result["resumed_from_step"], result["step"], result["epoch"]) == (16, 28, 1)


def test_warm_start_loads_weights_only_and_lists_the_keys_that_do_not_fit(trainings, stock_checkpoint):
    train = trainings("ddp-2-workers", warm_start=stock_checkpoint, trainer_kwargs={"max_epochs": 1})

    same = train("models:Regression", model_kwargs={"lr": 0})
    wider = train("models:Regression", model_kwargs={"hidden": 9})

    assert (same["step"], same["resumed_from_step"]) == (12, None)
    assert_identical(weights(same), read_checkpoint(Path(stock_checkpoint), "")["state_dict"])
    assert "left as initialized: layers.0.weight (8, 4) -> (9, 4), layers.0.bias" in wider["said"]


def test_a_resume_neither_reports_an_older_validation_nor_ranks_by_a_former_monitor(trainings, interrupt):
    train = trainings("cpu-2-workers", trainer_kwargs={"max_epochs": 3, "check_val_every_n_epoch": 2})
    interrupt(train, 30, monitor="val_loss")

    resumed = train(MODEL, run="disturbed", monitor="train_loss")

    scores = {saved["step"]: saved["score"] for saved in resumed["progress"]["checkpoints"]}
    assert scores == {
        one.metadata["step"]: one.metadata["metrics"]["train_loss"] for one in train.run("disturbed").checkpoints()
    }
    assert "val_loss" not in next(train.run("disturbed").checkpoints()).metadata["metrics"]


def test_a_weighted_run_with_a_small_cache_and_collate_processes_resumes_exactly_on_a_larger_cache(
    trainings, interrupt, tmp_path
):
    rows = encode(points(200))
    dataset = make_dataset(tmp_path / "store", 45, train={**rows, "w": np.arange(200) % 3})
    options = {"dataset_uri": dataset.uri, "sample_weight": "w", "collate": "resumable:jitter", "checkpoint_steps": 5}
    train = trainings("ddp-2-workers", **options)
    train.ranks.run(set_variable, LIMIT_VARIABLE, "1000")
    try:
        undisturbed = train(MODEL)
        interrupt(train, 17, collate_workers=2)
    finally:
        train.ranks.run(set_variable, LIMIT_VARIABLE, "")

    resumed = train(MODEL, run="disturbed")

    assert resumed["resumed_from_step"] == 15 and "does not fit a node's cache" in resumed["said"]
    assert_identical(weights(resumed), weights(undisturbed))
