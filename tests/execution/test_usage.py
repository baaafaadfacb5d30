"""Mapping, `dag.test()`, odd text, large logs and secrets."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.gated import jobs_of
from tests.support.tasks import Task
from tests.support.waiting import wait_for


def test_mapped_tasks_with_default_args_each_get_their_own_job(airflow, store):
    run_id = airflow.trigger("mapped", {"store": store})

    state = wait_for(lambda: {airflow.run_state("mapped", run_id)} & {"success", "failed"}, "the run", timeout=300)

    assert state == {"success"}, [(ti["task_id"], ti["state"]) for ti in airflow.task_instances("mapped", run_id)]
    results = [airflow.xcom("mapped", run_id, "double", map_index=index) for index in (0, 1)]
    assert results == [{"twice": 6, "run_id": run_id}, {"twice": 8, "run_id": run_id}]
    assert len({airflow.xcom("mapped", run_id, "submit", "job_id", index) for index in (0, 1)}) == 2
    links = airflow.api.get(f"/dags/mapped/dagRuns/{run_id}/taskInstances/double/links", params={"map_index": 1}).json()
    assert links["extra_links"]["Ray job"].endswith(airflow.xcom("mapped", run_id, "double", "job_id", 1))


def test_dag_test_runs_deferrable_tasks(airflow, store, tmp_path):
    dag_file = Path(__file__).parents[1] / "dags" / "mapped.py"
    # A copy of the database, so that the running scheduler does not take these tasks too.
    with sqlite3.connect(airflow.folder / "airflow.db") as source, sqlite3.connect(tmp_path / "airflow.db") as copy:
        source.backup(copy)
    environment = {**airflow.env, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/airflow.db"}

    done = subprocess.run([sys.executable, dag_file, store], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, [line for line in (done.stdout + done.stderr).splitlines() if "[info" not in line]


def test_odd_text_in_arguments_and_run_ids_stays_text(airflow, ray_cluster, tmp_path):
    text = f'it\'s "$(touch {tmp_path}/ran)" 日本'
    entrypoint = ["python", "-c", "import sys; print('got', sys.argv[1])", text]

    task = Task(airflow, "RayJobOperator", run_id="a run's $(id) é", entrypoint=entrypoint, execution_timeout=300)

    assert task.result() == {"job_id": jobs_of(ray_cluster, task)[0]["submission_id"]}
    assert f"got {text}" in task.log()
    assert not (tmp_path / "ran").exists()


def test_a_200_mb_log_is_never_fetched_whole(airflow, proxy):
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


def test_secrets_of_the_connections_appear_nowhere_unless_forwarded(both, airflow, ray_cluster, s3, store):
    header = "canary-header-value"
    extra = json.dumps({"headers": {"X-Gateway": header}})
    airflow.add_connection("canary", conn_type="ray", host=ray_cluster.url, password=ray_cluster.token, extra=extra)
    pair = [task.running() for task in both(ray_conn_id="canary")]

    def traces():
        with sqlite3.connect(f"file:{next(airflow.folder.rglob('*.db'))}?mode=ro", uri=True) as database:
            tables = ("xcom", "rendered_task_instance_fields", "task_instance", "task_state_store", "log")
            rows = [row for table in tables for row in database.execute(f"select * from {table}")]
        storage = Storage(s3.client)
        stored = [storage.read(entry.uri) for entry in storage.list(f"{store}/jobs/")]
        logs = [path.read_text() for task in pair for path in airflow.folder.glob(f"logs/*/run_id={task.key[1]}/*/*")]
        return repr([rows, stored, logs, [task.jobs() for task in pair]])

    # A trigger's row is encrypted, so its content is checked where Airflow logs it: in the event that repeats it.
    seen = traces()
    for task in pair:
        task.open()
    assert [task.result() for task in pair] == ["the result"] * 2
    seen += traces()

    assert pair[1].xcom("job_id") in seen and "Trigger fired event" in seen
    assert [secret for secret in (ray_cluster.token, header, s3.secret_key) if secret in seen] == []
    forwarded = both(forward_credentials=True, modes=["blocking"])[0].running()
    assert forwarded.jobs()[0]["runtime_env"]["env_vars"]["AWS_SECRET_ACCESS_KEY"] == s3.secret_key
    assert s3.secret_key not in forwarded.log()
