"""The task's exception is the root cause, and a retry is spent only where it can help."""

import pytest

from tests.support.gated import jobs_of
from tests.support.tasks import Task


def test_a_failing_function_gives_its_own_error_once_and_is_retried(both):
    pair = both(retried=True)
    for task in pair:
        task.open("raise")

    for task in pair:
        error = task.error(try_number=2)
        assert (error["type"], error["message"]) == ("UserCodeError", "KeyError: 'the gate said so'")
        assert "raise KeyError" in error["traceback"]
        assert task.log().count("KeyError: 'the gate said so'") == 1
        assert task.statuses() == ["FAILED", "FAILED"]


def test_a_job_that_exits_with_zero_but_no_result_is_not_green(both):
    pair = both()
    for task in pair:
        task.open("vanish")

    for task in pair:
        assert "without writing its result" in task.error()["message"]


def test_what_a_retry_cannot_mend_skips_the_retries(both, airflow, ray_cluster, s3):
    airflow.add_connection("wrong_token", conn_type="ray", host=ray_cluster.url, password="not-the-token")
    no_keys = {"env_vars": {"AWS_ACCESS_KEY_ID": "unknown", "AWS_SECRET_ACCESS_KEY": "unknown"}}
    cases = [
        ({"ray_conn_id": "wrong_token"}, "AuthenticationError", "Check the token"),
        ({"ray_conn_id": "absent"}, "ConfigurationError", "no connection 'absent'"),
        ({"aws_conn_id": "absent"}, "ConfigurationError", "no connection 'absent'"),
        ({"imports": ["featurs"]}, "ConfigurationError", "Did you mean 'features'"),
        ({"poll_interval": "soon"}, "ConfigurationError", "poll_interval is 'soon'"),
        *[({"runtime_env": no_keys}, "ConfigurationError", "cannot use the store")] * (s3.kind.lower() == "seaweedfs"),
    ]
    tasks = [both(retried=True, modes=["deferred"], **arguments)[0] for arguments, _, _ in cases]

    for task, (_, kind, words) in zip(tasks, cases, strict=True):
        error = task.error()
        assert error["type"] == kind and words in error["message"] + error["traceback"], error
        assert task.instance["try_number"] == 1


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_command_and_a_sensor_fail_with_the_exit_code_and_the_last_lines(airflow, deferrable):
    task = Task(airflow, "RayJobOperator", entrypoint="echo out of cheese; exit 78", deferrable=deferrable)
    error = task.error()
    sensor = Task(airflow, "RayJobSensor", retried=True, job_id=task.xcom("job_id"), deferrable=deferrable)

    assert (error["type"], "exit code 78" in error["message"]) == ("JobFailedError", True)
    assert "out of cheese" in error["traceback"]
    assert sensor.error() == error


def test_a_sensor_that_times_out_leaves_the_job_alone(airflow, ray_cluster):
    task = Task(airflow, "RayJobOperator", entrypoint="sleep 600", wait_for_completion=False)
    job = task.result()
    sensors = [
        Task(airflow, "RayJobSensor", job_id=job, timeout=2, poke_interval=1, deferrable=d) for d in (False, True)
    ]

    assert all("AirflowSensorTimeout" in sensor.wait("failed").log() for sensor in sensors)
    assert [job["status"] for job in jobs_of(ray_cluster, task)] == ["RUNNING"]
    ray_cluster.api.post(f"/api/jobs/{job['job_id']}/stop")
