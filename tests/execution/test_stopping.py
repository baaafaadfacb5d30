"""On real services: no job outlives the wish to run it."""

import os
import signal

import pytest

from tests.support.gated import jobs_of
from tests.support.tasks import Task
from tests.support.waiting import wait_for

# A job that is told to stop through Ray and through the store ends by whichever comes first.
ENDED = ("STOPPED", "FAILED")


def ends_itself(cluster, task):
    """Ray's last words on the task's one job, once that has failed."""
    wait_for(lambda: [job["status"] for job in jobs_of(cluster, task)] == ["FAILED"], "the job to end itself")
    return jobs_of(cluster, task)[0]["message"]


@pytest.mark.parametrize(
    "marks", [("failed", "success"), pytest.param(("success", "failed"), marks=pytest.mark.long)], ids="-".join
)
def test_clear_stops_the_job_and_submits_anew_and_marking_the_task_stops_that(both, airflow, marks):
    pair = [task.running() for task in both()]

    for task in pair:
        task.clear()
    for task, state in zip(pair, marks, strict=True):
        airflow.mark(*task.running(try_number=2).key, state)

    for task in pair:
        # By its id, since this try may also have seen the first job stop.
        stopped = f"Job {task.jobs()[1]['submission_id']} has stopped"
        wait_for(lambda: stopped in task.log(2), f"the {task.mode} task to confirm the stop")  # noqa: B023
        assert [status in ENDED for status in task.statuses()] == [True, True]


def test_clear_after_success_runs_the_job_again(both):
    (task,) = both(modes=["blocking"])
    task.open()
    task.wait("success").clear()

    assert task.result(try_number=2) == "the result"
    assert task.statuses() == ["SUCCEEDED", "SUCCEEDED"]


def test_each_time_limit_ends_its_job(both, ray_cluster):
    """Side by side, so that the waits overlap."""
    overdue = both(execution_timeout=20)
    (orphan,) = both(orphan_timeout=8, modes=["blocking"])
    (pending,) = both(entrypoint_num_gpus=1, startup_timeout=9, modes=["blocking"])

    os.kill(orphan.running().instance["pid"], signal.SIGKILL)

    assert "OrphanedError" in ends_itself(ray_cluster, orphan)
    for task in overdue:
        assert task.error()["type"] == "DeadlineError"
        wait_for(lambda: [status in ENDED for status in task.statuses()] == [True], "the job to end")  # noqa: B023
    error = pending.error()
    assert error["type"] == "StartupTimeoutError"
    assert "asks for 1 GPU; the cluster has 8 CPU" in error["message"] and "not confirmed" not in error["message"]
    assert pending.statuses() == ["FAILED"]


@pytest.mark.long
def test_execution_timeout_stops_the_job_and_the_retry_submits_anew(both):
    pair = both(retried=True, execution_timeout=20)

    for task in pair:
        task.running(try_number=2).open()

    for task in pair:
        assert task.result(try_number=2) == "the result"
        first, second = task.statuses()
        assert first in ENDED and second == "SUCCEEDED"


@pytest.mark.long
def test_where_airflow_cannot_act_the_job_ends_itself_at_the_execution_timeout(both, airflow, ray_cluster):
    (function,) = both(execution_timeout=20, modes=["blocking"])
    command = Task(airflow, "RayJobOperator", entrypoint="sleep 600", execution_timeout=20)

    for task in (function, command):
        wait_for(lambda: "Submitted job" in task.log(), "the job")  # noqa: B023
        os.kill(task.instance["pid"], signal.SIGKILL)

    assert "DeadlineError" in ends_itself(ray_cluster, function)
    assert "execution_timeout has passed" in ends_itself(ray_cluster, command)


@pytest.mark.long
def test_a_job_that_someone_else_stopped_is_not_green(both, ray_cluster):
    task = both(modes=["deferred"])[0].running()

    ray_cluster.api.post(f"/api/jobs/{task.xcom('job_id')}/stop")

    assert task.error()["type"] == "JobStoppedError"


@pytest.mark.long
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
