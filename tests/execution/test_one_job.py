"""On real services: whatever happens to Airflow or the network, the task keeps its one job and ends with its result."""

import os
import signal

import pytest
import sqlalchemy

from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.canaries import found_in_store
from tests.support.data import write_files
from tests.support.proxy import CUT, LOSE_REPLY
from tests.support.waiting import wait_for

ODD_TEXT = 'it\'s "$(echo no)" `id`; naïve 日本'
HEADER, CANARY = "canary-header-value", "canary-token"
INDEX = f"http://me:{CANARY}@127.0.0.1:1/simple"


def finish(pair, try_number=1, value="the result"):
    for task in pair:
        task.open()
    for task in pair:
        assert task.result(try_number=try_number) == value
        assert task.statuses() == ["SUCCEEDED"]


def traces(pair, airflow):
    """All that the tasks have left in Airflow's database, their logs and Ray, as one text."""
    engine = sqlalchemy.create_engine(airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"], poolclass=sqlalchemy.NullPool)
    with engine.connect() as database:
        tables = ("xcom", "rendered_task_instance_fields", "task_instance", "task_state_store", "log")
        rows = [
            str(value)
            for table in tables
            for row in database.exec_driver_sql(f"select * from {table}")
            for value in row
        ]
    logs = [path.read_text() for task in pair for path in airflow.folder.glob(f"logs/*/run_id={task.key[1]}/*/*")]
    jobs = [job for task in pair for job in task.jobs()]
    assert rows and logs and jobs
    return repr([rows, logs, jobs])


def test_a_job_runs_once_over_a_bad_network_shows_its_output_and_leaks_no_secret(
    both, proxy, airflow, ray_cluster, s3, store, tmp_path
):
    extra = {"headers": {"X-Gateway": HEADER}}
    airflow.add_connection("gateway", conn_type="ray", host=proxy.url, password=ray_cluster.token, extra=extra)
    proxy.fault = lambda method, path: LOSE_REPLY if method == "POST" else None
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "*.key", "code/a.py": ""})
    code = write_files(tmp_path / "code", {".env": CANARY, "a.key": CANARY, "requirements.txt": f"-i {INDEX}"})
    secrets = {"working_dir": str(code), "runtime_env": {"env_vars": {"HF_TOKEN": CANARY, "INDEX": INDEX}}}

    pair = [task.running() for task in both(ray_conn_id="gateway", value=ODD_TEXT, **secrets)]

    assert [request["headers"]["X-Gateway"] for request in proxy.faults(LOSE_REPLY)] == [HEADER] * 2
    assert [task.instance["state"] for task in pair] == ["running", "deferred"]
    proxy.fault = lambda method, path: CUT
    for task in pair:
        (job,) = task.jobs()
        assert (job["metadata"]["airflow_dag_id"], job["metadata"]["airflow_task_id"]) == ("gated", "task")
        assert task.xcom("rayxla_job_url").endswith(f"/#/jobs/{job['submission_id']}")
        wait_for(lambda: "still watching" in task.log(), "a poll to meet the outage")  # noqa: B023
    proxy.heal()
    seen = traces(pair, airflow)

    finish(pair, value=ODD_TEXT)

    for log in (task.log() for task in pair):
        assert log.count("at the gate") == 1
        assert "::group::Job output: " in log
        assert "\x1b" not in log and "50%|" not in log
    # A trigger's row is encrypted, so its content is checked where Airflow logs it: in the event that repeats it.
    seen += traces(pair, airflow)
    assert "Trigger fired event" in seen
    assert [secret for secret in (ray_cluster.token, HEADER, s3.secret_key) if secret in seen] == []
    assert found_in_store(Storage(s3.client), store, [ray_cluster.token, HEADER, s3.secret_key, CANARY, INDEX]) == []


def test_an_evicted_worker_leaves_the_job_for_its_retry_and_forwarded_keys_are_masked_and_removed(both, s3):
    shown = {"variable": "AWS_SECRET_ACCESS_KEY"}
    task = both(retried=True, modes=["blocking"], forward_credentials=True, op_kwargs=shown)[0].running()

    os.kill(pid := task.instance["pid"], signal.SIGTERM)
    wait_for(lambda: "is left running" in task.log(), "the task to see that it was not cleared")
    os.kill(pid, signal.SIGKILL)

    (job,) = task.running(try_number=2).jobs()
    assert job["runtime_env"]["env_vars"]["AWS_SECRET_ACCESS_KEY"] == s3.secret_key
    task.open()

    assert task.result(try_number=2) == "the result"
    assert "Attached to job" in task.log(2)
    assert task.cluster.api.get(f"/api/jobs/{job['submission_id']}").status_code == 404
    for log in (task.log(1), task.log(2)):
        assert "AWS_SECRET_ACCESS_KEY is ***" in log and s3.secret_key not in log


@pytest.mark.long
def test_after_the_scheduler_and_the_triggerer_are_killed_the_job_is_found_again(both, airflow):
    pair = blocking, deferred = [task.running() for task in both(retried=True)]
    wait_for(lambda: deferred.xcom("rayxla_log_cursor"), "the trigger to note how far it has read")

    # With the LocalExecutor, the blocking task's process dies with the scheduler.
    for component in ("scheduler", "triggerer"):
        airflow.kill(component)
    for component in ("scheduler", "triggerer"):
        airflow.start_component(component)

    blocking.running(try_number=2)
    finish(pair)
    assert "Attached to job" in blocking.log()
    assert deferred.instance["try_number"] == 1
    assert deferred.log().count("at the gate") == 1


@pytest.mark.long
def test_a_result_that_was_never_returned_is_taken_even_after_a_clear(both):
    task = both(modes=["blocking"])[0].running()
    os.kill(pid := task.instance["pid"], signal.SIGSTOP)
    task.open()
    wait_for(lambda: task.statuses() == ["SUCCEEDED"], "the job to end")

    os.kill(pid, signal.SIGKILL)
    task.wait("failed").clear()

    finish([task], try_number=2)


def test_a_gateway_that_wants_a_new_token_in_mid_run_costs_no_job(both, proxy, airflow, ray_cluster):
    def connect(ticket):
        extra = {"headers": {"X-Ticket": ticket}}
        airflow.add_connection("rotated", conn_type="ray", host=proxy.url, password=ray_cluster.token, extra=extra)

    connect("old")
    pair = [task.running() for task in both(ray_conn_id="rotated")]

    proxy.demands = lambda method, headers: None if headers["X-Ticket"] == "new" else 401
    for task in pair:
        wait_for(lambda: "HTTP 401" in task.log(), "a poll to be refused")  # noqa: B023
    connect("new")
    for task in pair:
        path = f"/api/jobs/{task.xcom('job_id')}"
        asked = lambda: [one for one in proxy.faults(None, path) if one["headers"]["X-Ticket"] == "new"]  # noqa: B023, E731
        wait_for(asked, "a poll with the new ticket")

    finish(pair)
