"""On real services: the task's exception is the root cause, and a retry is spent only where it can help."""

from tests.support.gated import jobs_of
from tests.support.tasks import Task


def test_a_failing_function_gives_its_own_error_once_and_is_retried(both):
    (task,) = both(retried=True, modes=["blocking"])
    task.open("raise")

    error = task.error(try_number=2)

    assert (error["type"], error["message"]) == ("UserCodeError", "KeyError: 'the gate said so'")
    assert "raise KeyError" in error["traceback"]
    assert task.log().count("KeyError: 'the gate said so'") == 1
    assert task.statuses() == ["FAILED", "FAILED"]


def test_what_a_retry_cannot_mend_skips_the_retries(both, airflow, ray_cluster, s3):
    airflow.add_connection("wrong_token", conn_type="ray", host=ray_cluster.url, password="not-the-token")
    no_keys = {"env_vars": {"AWS_ACCESS_KEY_ID": "unknown", "AWS_SECRET_ACCESS_KEY": "unknown"}}
    cases = [
        ({"ray_conn_id": "wrong_token"}, "AuthenticationError", "Check the token"),
        ({"ray_conn_id": "absent"}, "ConfigurationError", "no connection 'absent'"),
        ({"imports": ["featurs"]}, "ConfigurationError", "Did you mean 'features'"),
        # moto's server accepts any keys.
        *[({"runtime_env": no_keys}, "ConfigurationError", "cannot use the store")] * (s3.kind.lower() == "seaweedfs"),
    ]
    tasks = [both(retried=True, modes=["deferred"], **arguments)[0] for arguments, _, _ in cases]

    for task, (_, kind, words) in zip(tasks, cases, strict=True):
        error = task.error()
        assert error["type"] == kind and words in error["message"] + error["traceback"], error
        assert task.instance["try_number"] == 1


def test_a_command_gets_odd_text_as_it_is_and_fails_its_task_and_a_sensor_with_its_last_lines(
    airflow, ray_cluster, tmp_path
):
    text = f'it\'s "$(touch {tmp_path}/ran)" 日本'
    entrypoint = ["python", "-c", "import sys; print('got', sys.argv[1]); sys.exit(78)", text]

    task = Task(airflow, "RayJobOperator", run_id="a run's $(id) é", entrypoint=entrypoint, execution_timeout=300)
    error = task.error()
    sensor = Task(airflow, "RayJobSensor", retried=True, job_id=task.xcom("job_id"))

    assert task.xcom("job_id") == jobs_of(ray_cluster, task)[0]["submission_id"]
    assert (error["type"], "exit code 78" in error["message"]) == ("JobFailedError", True)
    assert f"got {text}" in error["traceback"] and f"got {text}" in task.log()
    assert not (tmp_path / "ran").exists()
    assert (sensor.error(), sensor.instance["try_number"]) == (error, 1)


def test_an_error_whose_text_postgres_refuses_still_reaches_its_deferred_task(airflow):
    entrypoint = ["python", "-c", r"import os; os.write(1, b'before\0after\n'); exit(3)"]

    error = Task(airflow, "RayJobOperator", entrypoint=entrypoint, deferrable=True).error()

    assert r"before\x00after" in error["traceback"]
