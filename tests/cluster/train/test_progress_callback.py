"""What a run tells the UI and keeps as its history."""

import pytest

from tests.support.ranks import RankError


def test_recording_progress_neither_runs_nor_reads_anything_on_the_device_in_a_step(trainings):
    result = trainings("ddp-1-worker")("odd_models:Metered", trainer_kwargs={"max_epochs": 1})

    assert result["metrics"]["transfers"] == 0
    assert result["metrics"]["graphs_per_step"] == result["metrics"]["syncs_per_step"] == 1
    assert [step for step, _ in result["progress"]["curves"]["loss"]] == list(range(1, 13))
    assert (result["progress"]["epoch"], result["progress"]["marks"]["checkpoints"]) == (0, [12])


def test_the_curve_of_a_run_that_diverged_shows_it(trainings):
    train = trainings("ddp-1-worker", trainer_kwargs={"max_epochs": 5})

    with pytest.raises(RankError, match="DivergedError"):
        train("odd_models:Diverging", run="r", model_kwargs={"weights_too": False})

    finite = [value is not None for _, value in train.run("r").curves()["curves"]["loss"]]
    assert finite[:37] == [True] * 12 + [False] * 25
