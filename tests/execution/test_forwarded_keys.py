"""Ray's record of a job with forwarded keys is removed when the task is done with it, and never before."""

import json

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.execution import task_instance
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.task import Watch
from tests.support.clock import Clock
from tests.support.proxy import CUT
from tests.support.simulation import Killed, SimulatedTask, throw


@pytest.fixture(params=["blocking", "deferred"])
def task(request, tmp_path, monkeypatch):
    aws = {"conn_type": "aws", "login": "the-key-id", "password": "the-key", "extra": {"region_name": "us-east-1"}}
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(aws))
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=request.param == "deferred")
    task.jobs_take(100)
    return task


def removed(task):
    return [job.deleted for job in task.dashboard.jobs.values()]


def killed_try(task):
    task.clock.after(10, lambda: throw(Killed()))
    with pytest.raises(Killed):
        task.run(forward_credentials=True)
    return list(task.dashboard.jobs.values())[-1]


def test_it_goes_after_the_result_and_the_log_and_a_retry_needs_no_other_job(task):
    def last_words(job):
        task.clock.after(100, lambda: (setattr(job, "output", "goodbye\n"), task.succeed(job)))

    task.dashboard.on_submit = last_words

    assert [task.run(forward_credentials=True) for _ in range(2)] == ["the result"] * 2
    assert removed(task) == [True] and "goodbye" in task.log


def test_it_stays_without_forwarding(task):
    task.run()

    assert removed(task) == [False]


@pytest.mark.parametrize("reported", [True, False])
def test_it_goes_after_a_failure_once_the_workers_have_gone(task, reported):
    def crash(job):
        job.actors = 2
        task.fail(job, errors.UserCodeError("no good")) if reported else job.end("FAILED", 1, "no good")
        task.clock.after(40, lambda: setattr(job, "actors", 0))

    task.dashboard.on_submit = crash
    with pytest.raises(errors.JobFailedError, match="no good"):
        task.run(forward_credentials=True)
    assert removed(task) == [True]

    task.jobs_take(100)
    assert "-try2-" in task.run(forward_credentials=True)


@pytest.mark.parametrize("cleared", [False, True])
@pytest.mark.parametrize("released", [False, True])
def test_an_earlier_trys_goes_whether_its_job_is_taken_over_or_replaced(task, cleared, released):
    killed_try(task)
    if released:
        del task.state_store["rayxla_job"]["watch"]["forwarded"]
    if cleared:
        task.clear()

    task.run(forward_credentials=False)

    assert removed(task) == [True, False][: 1 + cleared]


def test_it_goes_when_a_job_that_has_reported_is_still_on_its_way_out(task):
    job = killed_try(task)
    task.files(job.job_id).write_result("early")
    task.clock.after(2, lambda: job.end("SUCCEEDED", 0))

    assert (task.run(forward_credentials=True), removed(task)) == ("early", [True])


def test_a_running_jobs_stays_for_the_retry_after_an_outage(task):
    task.jobs_take(2000)
    task.clock.after(10, lambda: task.dashboard.fail(CUT, seconds=615))
    with pytest.raises(errors.ClusterUnreachableError):
        task.run(forward_credentials=True)
    assert removed(task) == [False]

    assert "-try1-" in task.run(forward_credentials=True) and removed(task) == [True]


@pytest.mark.parametrize("fault", [CUT, 403, 405])
def test_a_removal_that_fails_is_a_warning(task, fault):
    task.dashboard.fail(fault, "DELETE")

    assert task.run(forward_credentials=True) in task.dashboard.jobs
    assert removed(task) == [False] and task.log.having("may still hold forwarded keys")


def test_a_try_that_was_cut_off_while_it_submitted_does_not_start_the_removed_job_again(task):
    task.run(forward_credentials=True)
    (job,) = task.dashboard.jobs.values()
    task.dashboard.requests.clear()

    task_instance.open_job(from_json(Watch, task.state_store["rayxla_job"]["watch"]), task.log).submit(job.request, [])

    assert [method for method, _ in task.dashboard.requests] == ["GET"]
