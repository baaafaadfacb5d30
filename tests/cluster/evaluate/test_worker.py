import pytest

from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.loop import Loop
from tests.user_code.features import encode


@pytest.mark.parametrize("model", [{}, {"datamodule": "odd_models:FromFiles"}], ids=["feed", "datamodule"])
@pytest.mark.parametrize(
    "shape", ["ddp-2-workers", "fsdp-4-devices", pytest.param("cpu-2-workers", marks=pytest.mark.long)]
)
def test_every_row_counts_exactly_once(groups, trainings, tmp_path, shape, model):
    train, test = trainings(shape, trainer_kwargs={"max_steps": 1}), encode(points(5, seed=4))
    trained = train("odd_models:Counting", model_kwargs={"sync_dist": False})
    dataset = make_dataset(tmp_path / "store", 2, test=test).uri

    result = Loop(groups, tmp_path).evaluate(trained, shape, dataset=dataset, global_batch_size=4, **model)

    assert result["rows"] == result["metrics"]["rows"] == 5
    for name in ("mean", "metric_mean"):
        low, high = result["intervals"][name]
        assert result["metrics"][name] == pytest.approx(test["y"].mean(), abs=1e-6)
        # With one row in each block, this is the textbook interval: Student's t for four degrees of freedom.
        assert (high - low) / 2 == pytest.approx(2.7764 * test["y"].std(ddof=1) / 5**0.5, rel=1e-3)
