"""One DAG with each main operator, through a real Airflow, Ray, S3 and XLA. `make test` runs no other."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from tests.support import data
from tests.support.tasks import FINAL
from tests.support.waiting import wait_for

DAG = "whole_retrain"


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("xla-cpu", marks=pytest.mark.smoke, id="xla"),
        pytest.param("cpu", marks=pytest.mark.long, id="cpu-1-worker"),
    ],
)
def test_a_model_is_trained_scored_promoted_and_predicts_for_rows_without_a_label(airflow, s3, store, raw, device):
    storage, coming = Storage(s3.client), data.points(20, seed=1, first_id=1000).drop(columns="y")
    raw("known.csv", data.points(200))
    raw("coming.csv", coming)

    run = airflow.trigger(DAG, {"store": store, "source": raw.prefix, "device": device})
    wait_for(lambda: airflow.run_state(DAG, run) in FINAL, "the DAG run to end", timeout=900)

    states = {task["task_id"]: task["state"] for task in airflow.task_instances(DAG, run)}
    assert set(states.values()) == {"success"}, [airflow.task_log(DAG, run, t) for t in states if states[t] == "failed"]
    results = {task: airflow.xcom(DAG, run, task) for task in states}
    model = Checkpoint.open(storage, results["train"]["checkpoint_uri"]).load_model()
    held_out = Dataset.open(storage, results["data"]["dataset_uri"]).to_arrow("test").to_pandas()
    with torch.no_grad():
        errors = model(torch.tensor(np.stack(held_out.x))).numpy() - held_out.y
        expected = model(torch.tensor(coming[list("abcd")].to_numpy(np.float32))).numpy()
    predicted = pd.read_parquet(
        io.BytesIO(storage.read(f"{results['predict']['predictions_uri']}/predictions.parquet"))
    )

    assert "no reference yet" in results["check"]["summary"]
    assert results["new"]["metrics"]["val_loss"] == pytest.approx((errors**2).mean(), rel=1e-4)
    assert (errors**2).mean() < held_out.y.var() / 2
    assert (results["old"]["metrics"], results["promote"]["version"]) == (None, 1)
    assert results["predict"]["checkpoint_uri"] == results["train"]["checkpoint_uri"]
    assert predicted["id"].tolist() == coming["id"].tolist()
    assert predicted["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)
