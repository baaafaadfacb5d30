"""A deferred training on the real Airflow, Ray, S3 and MLflow."""

import uuid

import pytest

from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.datasets import make_dataset
from tests.support.tasks import Task
from tests.support.waiting import wait_for
from tests.tracking.conftest import LOGIN, PASSWORD
from tests.tracking.test_runs import OPTIONS, SPLITS


@pytest.mark.long
def test_the_trigger_updates_the_run_a_mark_kills_it_and_a_clear_finishes_it(
    airflow, s3, store, gateway, server, tmp_path
):
    conn_id = f"mlflow-{uuid.uuid4().hex[:6]}"
    airflow.add_connection(conn_id, conn_type="http", host=gateway.url, login=LOGIN, password=PASSWORD)
    (trap := tmp_path / "trap").write_text("7 wait")
    given = {"store": store, "dataset": make_dataset(store, 45, Storage(s3.client), **SPLITS).uri, "device": "cpu"}
    given |= {"model": "tracked:Logging", "model_kwargs": {"trap": str(trap)}, "trainer_kwargs": OPTIONS}
    task = Task(airflow, "RayXLATrainOperator", global_batch_size=16, deferrable=True, mlflow_conn_id=conn_id, **given)

    def runs(status):
        return [run for run in server.runs(task.key[0]) if run["status"] == status and "val_loss" in run["metrics"]]

    wait_for(lambda: trap.with_suffix(".pid").exists() and runs("RUNNING"), "metrics during the training", 400)
    airflow.mark(*task.key, "failed")
    wait_for(lambda: runs("KILLED"), "the run to be killed")
    task.clear()
    result = task.result(try_number=2)

    (run,) = server.runs(task.key[0])
    assert (run["run_id"], run["status"]) == (result["mlflow_run_id"], "FINISHED")
    assert server.steps(run, "val_loss") == [4, 8, 12] and task.key[1] in run["tags"]["airflow.task_url"]
    assert task.xcom("rayxla_mlflow_url").endswith(run["run_id"])
    assert not any(secret in task.log(1) + task.log(2) for secret in (PASSWORD, gateway.token))
    assert "MLflow is behind" not in task.log(1) + task.log(2)
