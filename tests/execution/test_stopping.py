"""No job outlives the wish to run it."""

import os
import signal

import pytest

from tests.support.gated import jobs_of
from tests.support.tasks import Task
from tests.support.waiting import wait_for


def until(task, statuses):
    wait_for(lambda: task.statuses() == statuses, f"the {task.mode} task's jobs to be {statuses}", timeout=60)


@pytest.mark.parametrize("state", ["failed", "success"])
def test_marking_the_task_stops_its_job(both, airflow, state):
    pair = [task.running() for task in both()]

    for task in pair:
        airflow.mark(*task.key, state)

    for task in pair:
        wait_for(lambda: "has stopped" in task.log(), f"the {task.mode} task to confirm the stop")  # noqa: B023
        assert task.statuses() in (["STOPPED"], ["FAILED"])


def test_clear_stops_the_job_and_submits_anew_and_again_after_success(both, airflow):
    pair = [task.running() for task in both()]

    for task in pair:
        task.clear()
    for task in pair:
        task.running(try_number=2).open()
    for task in pair:
        assert task.result(try_number=2) == "the result"
        task.clear()

    for task in pair:
        assert task.result(try_number=3) == "the result"
        assert task.statuses()[1:] == ["SUCCEEDED", "SUCCEEDED"]


def test_execution_timeout_stops_the_job_and_the_retry_submits_anew(both):
    pair = both(retried=True, execution_timeout=15)

    for task in pair:
        task.running(try_number=2).open()

    for task in pair:
        assert task.result(try_number=2) == "the result"
        assert task.statuses()[0] in ("STOPPED", "FAILED")
        assert len(task.statuses()) == 2


def test_a_pending_job_says_what_it_waits_for_and_is_stopped(both, airflow):
    timed = both(entrypoint_num_gpus=1, startup_timeout=9)
    marked = both(entrypoint_resources={"unobtainium": 2})

    for task in marked:
        wait_for(lambda: "asks for 2 unobtainium; the cluster has 8 CPU" in task.log(), "the notice")  # noqa: B023
        airflow.mark(*task.key, "failed")

    for task in timed:
        error = task.error()
        assert error["type"] == "StartupTimeoutError"
        assert "asks for 1 GPU" in error["message"] and "not confirmed" not in error["message"]
    for task in (*timed, *marked):
        until(task, ["FAILED"])


def test_where_airflow_cannot_act_the_job_ends_itself(both, airflow, ray_cluster):
    orphan = both(orphan_timeout=8, modes=["blocking"])[0]
    overdue = both(execution_timeout=20, modes=["blocking"])[0]
    command = Task(airflow, "RayJobOperator", entrypoint="echo at the gate; sleep 600", execution_timeout=20)

    for task in (orphan, overdue, command):
        wait_for(lambda: "at the gate\n" in task.log() + "\n" and "Job output" in task.log(), "the job")  # noqa: B023
        os.kill(task.instance["pid"], signal.SIGKILL)

    for task, words in ((orphan, "OrphanedError"), (overdue, "DeadlineError"), (command, "execution_timeout")):
        wait_for(lambda: jobs_of(ray_cluster, task)[0]["status"] == "FAILED", "the job to end itself")  # noqa: B023
        assert words in jobs_of(ray_cluster, task)[0]["message"]


def test_a_job_that_someone_else_stopped_is_not_green(both, ray_cluster):
    pair = [task.running() for task in both()]

    for task in pair:
        ray_cluster.api.post(f"/api/jobs/{task.xcom('job_id')}/stop")

    assert [task.error()["type"] for task in pair] == ["JobStoppedError"] * 2


def test_a_forgotten_job_is_reported_as_lost_and_the_retry_submits_anew(both, ray_cluster):
    pair = [task.running() for task in both(retried=True)]
    lost = [task.xcom("job_id") for task in pair]

    ray_cluster.kill()
    ray_cluster.start()

    for task, job_id in zip(pair, lost, strict=True):
        task.running(try_number=2).open()
        assert f"JobLostError: The cluster does not know job {job_id}" in task.log(1)
    for task in pair:
        assert task.result(try_number=2) == "the result"
        assert task.statuses() == ["SUCCEEDED"]
