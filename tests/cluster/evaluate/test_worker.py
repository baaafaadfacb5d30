from unittest import mock

import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.user_code.features import encode


def evaluate(uri, dataset_uri, strategy, **model):
    from airflow_provider_rayxla.cluster.evaluate.worker import work
    from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
    from airflow_provider_rayxla.distributed import process

    built, shape = ModelSpec("odd_models:Counting", {"sync_dist": False}, **model), Shape("", strategy=strategy)
    spec = EvaluateSpec(uri, built, shape, 4, dataset_uri, None, EvaluateResult(uri, dataset_uri, "test"), None)
    payload = Payload("", "job", [], spec, open_checkpoint(uri).record, {})
    return to_json(work(mock.Mock(rank=process.current().rank), payload))


@pytest.mark.parametrize("model", [{}, {"datamodule": "odd_models:FromFiles"}], ids=["feed", "datamodule"])
@pytest.mark.parametrize(
    "shape", ["ddp-2-workers", "fsdp-4-devices", pytest.param("cpu-2-workers", marks=pytest.mark.long)]
)
def test_every_row_is_evaluated_exactly_once(trainings, tmp_path, shape, model):
    train, test = trainings(shape, trainer_kwargs={"max_steps": 1}), encode(points(5, seed=4))
    uri = train("odd_models:Counting", model_kwargs={"sync_dist": False})["checkpoint_uri"]

    result = train.ranks.run(
        evaluate, uri, make_dataset(tmp_path / "store", 2, test=test).uri, train.strategy, **model
    )[0]

    assert result["rows"] == result["metrics"]["rows"] == 5
    assert [result["metrics"][name] for name in ("mean", "metric_mean")] == pytest.approx(
        [test["y"].mean()] * 2, abs=1e-6
    )
