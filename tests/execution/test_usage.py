"""On real services: mapping, `dag.test()` and large logs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_provider_rayxla.local.airflow import AirflowInstance
from tests.support.tasks import Task
from tests.support.waiting import wait_for


def test_mapped_tasks_with_default_args_each_get_their_own_job(airflow, store):
    run_id = airflow.trigger("mapped", {"store": store})

    state = wait_for(lambda: {airflow.run_state("mapped", run_id)} & {"success", "failed"}, "the run", timeout=300)

    assert state == {"success"}, [(ti["task_id"], ti["state"]) for ti in airflow.task_instances("mapped", run_id)]
    results = [airflow.xcom("mapped", run_id, "double", map_index=index) for index in (0, 1)]
    assert results == [{"twice": 6, "run_id": run_id}, {"twice": 8, "run_id": run_id}]
    assert len({airflow.xcom("mapped", run_id, "submit", "job_id", index) for index in (0, 1)} - {None}) == 2
    links = airflow.api.get(f"/dags/mapped/dagRuns/{run_id}/taskInstances/double/links", params={"map_index": 1}).json()
    assert links["extra_links"]["Ray job"].endswith(airflow.xcom("mapped", run_id, "double", "job_id", 1))


@pytest.mark.long
def test_dag_test_runs_deferrable_tasks(ray_cluster, s3, store, tmp_path):
    dag_file = Path(__file__).parents[1] / "dags" / "mapped.py"
    ray = {"conn_type": "ray", "host": ray_cluster.url, "password": ray_cluster.token}
    aws = {"conn_type": "aws", "login": s3.access_key, "password": s3.secret_key}
    aws["extra"] = {"endpoint_url": s3.endpoint, "region_name": s3.region}
    connections = {"AIRFLOW_CONN_RAY_DEFAULT": json.dumps(ray), "AIRFLOW_CONN_AWS_DEFAULT": json.dumps(aws)}
    # Only its settings and its database are used: no component runs.
    environment = AirflowInstance(tmp_path, dag_file.parent, env=connections).env
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], env=environment, check=True)

    done = subprocess.run([sys.executable, dag_file, store], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, [line for line in (done.stdout + done.stderr).splitlines() if "[info" not in line]


@pytest.mark.long
def test_a_200_mb_log_is_never_fetched_whole(airflow, ray_cluster, proxy):
    airflow.add_connection("proxied", conn_type="ray", host=proxy.url, password=ray_cluster.token)
    flood = "for i in range(1_000_000): print(i, 'x' * 200)\nprint('the', 'last', 'line')"

    task = Task(
        airflow,
        "RayJobOperator",
        entrypoint=["python", "-c", flood],
        ray_conn_id="proxied",
        deferrable=True,
        poll_interval=4,
    )

    task.result()
    assert "the last line" in task.log()
    assert "prints faster than is copied here" in task.log()
    assert proxy.bytes_sent < 20e6
