"""Whatever happens to Airflow or the network, the task keeps its one job and ends with its result."""

import os
import signal

import pytest

from tests.support.proxy import CUT, HANG, LOSE_REPLY
from tests.support.waiting import wait_for

ODD_TEXT = 'it\'s "$(touch /tmp/x)" `id`; naïve 日本'


def finish(pair, try_number=1, value="the result"):
    for task in pair:
        task.open()
    for task in pair:
        assert task.result(try_number=try_number) == value
        assert task.statuses() == ["SUCCEEDED"]


def test_a_job_runs_once_names_its_task_and_shows_its_output_while_it_runs(both):
    pair = [task.running() for task in both(value=ODD_TEXT)]

    assert [task.instance["state"] for task in pair] == ["running", "deferred"]
    for task in pair:
        (job,) = task.jobs()
        assert (job["metadata"]["airflow_dag_id"], job["metadata"]["airflow_task_id"]) == ("gated", "task")
        assert task.xcom("rayxla_job_url").endswith(f"/#/jobs/{job['submission_id']}")
    finish(pair, value=ODD_TEXT)
    for log in (task.log() for task in pair):
        assert log.count("at the gate") == 1
        assert "::group::Job output: " in log
        assert "\x1b" not in log and "50%|" not in log


def test_a_lost_reply_to_the_submit_and_every_outage_leave_the_same_job(both, proxy):
    proxy.fault = lambda method, path: LOSE_REPLY if method == "POST" else None
    pair = [task.running() for task in both(ray_conn_id="proxied")]
    assert len(proxy.faults(LOSE_REPLY)) == 2

    for fault in (502, 429, 404, CUT, HANG):
        proxy.fault = lambda method, path, fault=fault: fault
        for task in pair:
            job_id = task.xcom("job_id")
            wait_for(lambda: proxy.faults(fault, f"/api/jobs/{job_id}"), f"a poll to meet {fault}")  # noqa: B023
    proxy.heal()
    proxy.released.set()

    finish(pair)


def test_a_result_in_the_store_is_green_while_the_dashboard_is_down_and_logs_fail(both, proxy):
    proxy.fault = lambda method, path: 500 if "/logs" in path else None
    pair = both(ray_conn_id="proxied")
    for task in pair:
        wait_for(lambda: "Could not fetch the job's output" in task.log(), "a warning about logs")  # noqa: B023

    proxy.fault = lambda method, path: 502

    for task in pair:
        task.open()
    assert [task.result() for task in pair] == ["the result"] * 2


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


def test_an_evicted_worker_leaves_the_job_for_its_retry(both):
    task = both(retried=True, modes=["blocking"])[0].running()

    os.kill(task.instance["pid"], signal.SIGTERM)
    wait_for(lambda: "is left running" in task.log(), "the task to see that it was not cleared")
    os.kill(task.instance["pid"], signal.SIGKILL)

    finish([task.running(try_number=2)], try_number=2)


@pytest.mark.parametrize("cleared", [False, True])
def test_a_result_that_was_never_returned_is_taken(both, airflow, cleared):
    task = both(retried=not cleared, modes=["blocking"])[0].running()
    os.kill(pid := task.instance["pid"], signal.SIGSTOP)
    task.open()
    wait_for(lambda: task.statuses() == ["SUCCEEDED"], "the job to end")

    os.kill(pid, signal.SIGKILL)
    if cleared:
        task.wait("failed").clear()

    finish([task], try_number=2)
