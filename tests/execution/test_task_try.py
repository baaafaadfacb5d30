"""The tries of one task, through its operator, on a simulated clock and network. Most run blocking and deferred."""

import json
import math
import shlex
from datetime import timedelta

import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout

from airflow_provider_rayxla import RayJobOperator, errors
from tests.support.clock import Clock
from tests.support.dashboard import TOKEN, URL
from tests.support.proxy import CUT, LOSE_REPLY
from tests.support.simulation import Killed, SimulatedTask, throw
from tests.support.waiting import wait_for

blocking_only = pytest.mark.parametrize("task", ["blocking"], indirect=True)


@pytest.fixture(params=["blocking", "deferred"])
def task(request, tmp_path, monkeypatch):
    """Its jobs succeed after 100 s, and return their own id."""
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=request.param == "deferred")
    task.jobs_take(100)
    return task


def jobs(task):
    return list(task.dashboard.jobs.values())


def killed_after(task, seconds, **arguments):
    """A try whose process dies. Gives the job that it leaves."""
    task.clock.after(seconds, lambda: throw(Killed()))
    with pytest.raises(Killed):
        task.run(**arguments)
    return jobs(task)[-1]


def failure(task, *operator, **arguments):
    with pytest.raises(errors.RayXLAError) as raised:
        task.run(*operator, **arguments)
    return raised.value


def is_retried(error):
    return not isinstance(error, AirflowFailException)


def test_a_job_runs_once_and_names_its_task(task):
    task.dashboard.fail(LOSE_REPLY, "POST")

    result = task.run()

    (job,) = jobs(task)
    assert result == task.xcom["job_id"] == job.job_id
    assert task.xcom["rayxla_job_url"] == f"{URL}/#/jobs/{job.job_id}"
    assert {"airflow_dag_id": "dag", "airflow_run_id": "run"}.items() <= job.request["metadata"].items()
    assert TOKEN not in repr([job.request, task.xcom, task.state_store, task.log])


def test_the_retry_of_a_killed_try_attaches(task):
    job = killed_after(task, 10)

    assert task.run() == job.job_id
    assert task.dashboard.statuses() == ["SUCCEEDED"] and task.log.having("Attached to job")


@pytest.mark.parametrize("arrived", [False, True])
def test_a_try_that_dies_while_it_submits_leads_to_one_job(task, arrived):
    def die(method, path):
        if method == "POST" and not arrived:
            raise Killed
        if task.dashboard.jobs:
            raise Killed

    task.dashboard.fault = die
    with pytest.raises(Killed):
        task.run()
    task.dashboard.heal()

    result = task.run()

    assert [job.job_id for job in jobs(task)] == [result]
    assert ("-try1-" if arrived else "-try2-") in result


def test_no_job_is_submitted_that_the_next_try_could_not_find(task):
    task.state_store.fault = RuntimeError("the database is busy")

    with pytest.raises(RuntimeError):
        task.run()

    assert jobs(task) == []


def test_tries_that_meet_a_long_outage_submit_nothing_and_the_one_after_it_attaches(task):
    task.jobs_take(2000)
    task.clock.after(10, lambda: task.dashboard.fail(CUT, seconds=1500))

    for error in (failure(task), failure(task)):
        assert isinstance(error, errors.ClusterUnreachableError) and is_retried(error)

    assert [task.run()] == [job.job_id for job in jobs(task)]


@pytest.mark.parametrize("cleared", [False, True])
@pytest.mark.parametrize("cluster", ["up", "down"])
def test_a_result_that_was_never_returned_is_taken(task, cleared, cluster):
    job = killed_after(task, 10)
    task.clock.sleep(100)
    task.dashboard.fail(CUT if cluster == "down" else None)
    if cleared:
        task.clear()

    assert task.run() == job.job_id
    assert len(jobs(task)) == 1 and task.xcom["job_id"] == job.job_id


def test_after_success_a_retry_returns_the_same_result_and_a_clear_a_new_one(task):
    first, retried = task.run(), task.run()
    task.clear()
    cleared, retried_again = task.run(), task.run()

    assert [job.job_id for job in jobs(task)] == [first, cleared] == [retried, retried_again]


@pytest.mark.parametrize(
    ("cleared", "arguments", "reason"),
    [
        (True, {}, "the task was cleared"),
        (False, {"op_kwargs": {"value": 2}}, "the task's arguments changed"),
        (False, {"runtime_env": {"pip": ["x"]}}, "the task's arguments changed"),
    ],
)
def test_a_running_job_that_is_no_longer_wanted_is_gone_before_the_next_starts(task, cleared, arguments, reason):
    first = killed_after(task, 10)
    first.stops_in, first.actors, first.actors_go_in = 20, 2, 20
    if cleared:
        task.clear()

    assert task.run(**arguments) == jobs(task)[1].job_id
    assert task.dashboard.statuses() == ["STOPPED", "SUCCEEDED"]
    assert task.files(first.job_id).stop_reason() == reason


def test_the_result_of_other_arguments_is_never_returned(task):
    killed_after(task, 10)
    task.clock.sleep(100)

    assert task.run(op_kwargs={"value": 2}) == jobs(task)[1].job_id


def test_a_job_that_will_not_stop_gets_no_successor(task):
    task.jobs_take(math.inf)
    killed_after(task, 10).stops_in = math.inf
    task.clear()

    for error in (failure(task), failure(task)):
        assert "still RUNNING after it was told to stop" in error.message
    assert len(jobs(task)) == 1


def test_a_clear_is_kept_for_the_first_try_that_can_act_on_it(task):
    first = task.run()
    task.clear()
    failure(task, poll_interval="soon")

    assert task.run() != first


def test_a_failing_function_gives_its_own_error_and_is_retried_with_a_new_job(task):
    raised = errors.UserCodeError("KeyError: 'x'", traceback="raise KeyError")
    task.dashboard.on_submit = lambda job: task.clock.after(5, lambda: task.fail(job, raised))

    error = failure(task)

    assert (type(error), str(error), is_retried(error)) == (errors.UserCodeError, str(raised), True)
    assert task.xcom["rayxla_error"] == raised.to_json()
    assert not task.log.having("KeyError"), "Airflow logs the exception, so the log would have it twice"
    task.jobs_take(5)
    assert task.run() == jobs(task)[1].job_id


@pytest.mark.parametrize(
    ("end", "kind"),
    [
        (lambda task, job: job.end("SUCCEEDED", 0), errors.JobFailedError),
        (lambda task, job: job.end("STOPPED"), errors.JobStoppedError),
        (lambda task, job: task.dashboard.jobs.clear(), errors.JobLostError),
    ],
    ids=["exits with no result", "stopped by someone else", "forgotten"],
)
def test_a_job_without_a_result_is_not_green_and_the_retry_submits_anew(task, end, kind):
    task.dashboard.on_submit = lambda job: task.clock.after(5, lambda: end(task, job))

    error = failure(task)

    assert (type(error), is_retried(error), task.xcom["rayxla_error"]["type"]) == (kind, True, kind.__name__)
    task.jobs_take(5)
    assert "-try2-" in task.run()


def test_a_jobs_error_that_a_retry_cannot_mend_skips_the_retries(task):
    task.dashboard.on_submit = lambda job: task.fail(job, errors.DivergedError("The loss is nan."))

    error = failure(task)

    assert isinstance(error, errors.DivergedError) and not is_retried(error)


@blocking_only
@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"ray_conn_id": "wrong_token"}, "AuthenticationError", "Check the token"),
        ({"ray_conn_id": "absent"}, "ConfigurationError", "no connection 'absent'"),
        ({"aws_conn_id": "absent"}, "ConfigurationError", "no connection 'absent'"),
        ({"poll_interval": "soon"}, "ConfigurationError", "poll_interval is 'soon'"),
    ],
)
def test_a_mistake_in_the_task_skips_the_retries_and_starts_no_job(task, monkeypatch, arguments, kind, words):
    monkeypatch.setenv("AIRFLOW_CONN_WRONG_TOKEN", json.dumps({"conn_type": "ray", "host": URL, "password": "no"}))

    error = failure(task, **arguments)

    assert (task.xcom["rayxla_error"]["type"], is_retried(error), jobs(task)) == (kind, False, [])
    assert words in error.message


@blocking_only
def test_an_error_on_airflows_side_is_recorded_without_its_text(task):
    task.state_store.fault = RuntimeError("password=hunter2")

    with pytest.raises(RuntimeError):
        task.run()

    assert "RuntimeError" in task.xcom["rayxla_error"]["message"] and "hunter2" not in repr(task.xcom)


def test_execution_timeout_stops_the_job_and_the_retry_submits_anew(task):
    error = failure(task, execution_timeout=timedelta(seconds=60))

    assert (type(error), is_retried(error)) == (errors.DeadlineError, True)
    assert task.dashboard.statuses() == ["STOPPED"] and 60 <= task.clock.now < 70
    task.jobs_take(50)
    assert task.run(execution_timeout=timedelta(seconds=60)) == jobs(task)[1].job_id


@blocking_only
@pytest.mark.parametrize("confirmed", [True, False])
def test_airflows_own_timer_stops_a_command_and_the_retry_never_attaches_to_it(task, confirmed):
    task.dashboard.on_submit = lambda job: setattr(job, "stops_in", 1 if confirmed else 100)
    task.clock.after(10, lambda: throw(AirflowTaskTimeout()))

    with pytest.raises(AirflowTaskTimeout) as raised:
        task.run(RayJobOperator, entrypoint="sleep 600")

    assert task.xcom["rayxla_error"]["type"] == "DeadlineError"
    assert task.dashboard.statuses() == ["STOPPED" if confirmed else "RUNNING"]
    assert ("not confirmed" in repr(getattr(raised.value, "__notes__", ""))) is not confirmed
    task.jobs_take(5)
    assert task.run(RayJobOperator, entrypoint="sleep 600") == {"job_id": jobs(task)[1].job_id}


def test_a_job_is_told_the_deadline_of_the_try_that_watches_it(task):
    limit = {"execution_timeout": timedelta(seconds=500)}
    started = task.clock.time()
    files = task.files(killed_after(task, 10, **limit).job_id)
    assert files.lease().deadline == started + 500

    task.run(**limit)

    assert files.lease().deadline == started + 510


@blocking_only
def test_a_command_carries_its_deadline_with_it(task):
    deadline = task.clock.time() + 500

    task.run(RayJobOperator, entrypoint="sleep 5; echo 'so'", execution_timeout=timedelta(seconds=500))

    *_, module, until, command = shlex.split(jobs(task)[0].request["entrypoint"])
    assert (module.rpartition(".")[2], float(until), command) == ("deadline", deadline, "sleep 5; echo 'so'")


def test_startup_timeout_counts_from_the_submit_and_not_from_the_retry(task):
    pending = {"entrypoint_num_gpus": 1, "startup_timeout": 300}
    killed_after(task, 200, **pending)

    error = failure(task, **pending)

    assert type(error) is errors.StartupTimeoutError and "asks for 1 GPU" in error.message
    assert task.dashboard.statuses() == ["FAILED"] and 300 < task.clock.now < 320


def test_a_command_that_is_not_waited_for_is_submitted_once_and_has_no_deadline(task):
    arguments = {"entrypoint": "sleep 600", "wait_for_completion": False, "execution_timeout": timedelta(seconds=5)}

    first, retried = (task.run(RayJobOperator, **arguments) for _ in range(2))

    (job,) = jobs(task)
    assert first == retried == {"job_id": job.job_id}
    assert (job.status, job.request["entrypoint"]) == ("RUNNING", "sleep 600")


def signalled(task, state):
    task.state = state
    task.running.on_kill()


@blocking_only
@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize(
    ("state", "reason"),
    [(None, "cleared"), ("restarting", "cleared"), ("failed", "marked failed"), ("success", "marked success")],
)
def test_clearing_or_marking_the_task_stops_its_job(task, pending, state, reason):
    task.clock.after(10, lambda: signalled(task, state))

    error = failure(task, entrypoint_num_gpus=int(pending))

    (job,) = jobs(task)
    assert type(error) is errors.JobStoppedError and not job.alive
    assert task.files(job.job_id).stop_reason() == f"the task was {reason}"


@blocking_only
def test_a_signal_just_before_the_submit_still_stops_the_job(task):
    def signal_once(method, path):
        if method == "POST":
            task.dashboard.heal()
            signalled(task, "failed")
            wait_for(lambda: task.files(task.xcom["job_id"]).stop_reason(), "the stop", interval=0.01)

    task.dashboard.fault = signal_once

    assert type(failure(task)) is errors.JobStoppedError
    assert task.dashboard.statuses() == ["STOPPED"]


@blocking_only
@pytest.mark.parametrize("state", ["running", "up_for_retry"])
def test_an_evicted_worker_leaves_the_job_for_its_retry(task, state):
    task.clock.after(10, lambda: signalled(task, state))

    job = killed_after(task, 20)

    assert task.log.having(f"The task is still {state}, so job {job.job_id} is left running")
    assert task.run() == job.job_id


def with_newer_fields(value):
    """Every message in `value` with one more field. An empty dict is a mapping, and no message."""
    if not isinstance(value, dict) or not value:
        return value
    return {key: with_newer_fields(item) for key, item in value.items()} | {"from_a_newer_release": [1]}


def test_a_record_written_by_a_newer_release_still_leads_to_the_job(task):
    job = killed_after(task, 10)
    (key,) = task.state_store
    task.state_store[key] = with_newer_fields(task.state_store[key])

    assert task.run() == job.job_id
    assert len(jobs(task)) == 1


@pytest.mark.parametrize("task", ["deferred"], indirect=True)
@pytest.mark.parametrize("record", ["kept", "expired"])
def test_a_trigger_and_its_event_may_have_fields_from_a_newer_release(task, record):
    _, keywords = task.start().trigger.serialize()

    event = task.fire(task.load_trigger(with_newer_fields(keywords)))
    if record == "expired":
        task.state_store.clear()

    assert task.resume(with_newer_fields(event)) == jobs(task)[0].job_id
