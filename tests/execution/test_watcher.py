"""Watching a job, on a simulated clock and network. Every moment in these tests is the simulated one."""

import math
from itertools import pairwise

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.execution.watcher import PROGRESS_KEY
from tests.support.proxy import CUT, HANG, LOSE_REPLY
from tests.support.simulation import Watched, throw

OUTAGES = [502, 429, 404, CUT, HANG, LOSE_REPLY]


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path)


@pytest.mark.parametrize("value", [None, 0, {"a": [1]}])
def test_the_result_comes_from_the_store_at_the_first_poll_after_the_end(watched, value):
    watched.succeed_after(1000, value)

    assert watched.result() == value
    assert 1000 <= watched.clock.now <= 1010


@pytest.mark.parametrize(
    ("age", "fields", "delay"),
    [
        (0, {}, 1),
        (150, {}, 5),
        (9000, {}, 10),
        (0, {"poll_interval": 60}, 60),
        (0, {"poll_interval": 60, "orphan_timeout": 100}, 25),
    ],
)
def test_a_young_job_is_polled_often_and_any_job_before_its_lease_runs_out(watched, age, fields, delay):
    watcher = watched.watcher(**fields)
    watched.clock.sleep(age)

    assert watcher.delay() == delay


@pytest.mark.parametrize(
    ("end", "fields", "kind", "words"),
    [
        (("SUCCEEDED", 0), {}, errors.JobFailedError, "without writing its result"),
        (("STOPPED",), {}, errors.JobStoppedError, "was stopped before it finished"),
        (("STOPPED",), {"stored": False}, errors.JobStoppedError, "was stopped before it finished"),
        (("FAILED", 3), {}, errors.JobFailedError, "failed with exit code 3."),
        (("FAILED", 137), {}, errors.OutOfMemoryError, "lack of memory"),
        (("FAILED", -9), {}, errors.OutOfMemoryError, "lack of memory"),
        (("FAILED", None, "the node is running low on memory"), {}, errors.OutOfMemoryError, "lack of memory"),
        (("FAILED", None, "", "RUNTIME_ENV_SETUP_FAILURE"), {}, errors.JobFailedError, "set up its runtime_env"),
        (("FAILED", 78), {}, errors.ConfigurationError, "could not start"),
        (("FAILED", 78), {"stored": False}, errors.JobFailedError, "exit code 78"),
        (("FAILED", 124), {"deadline": 30}, errors.DeadlineError, "ended itself"),
        (("FAILED", 124), {"deadline": 900}, errors.JobFailedError, "exit code 124"),
        (("FAILED", 124), {"deadline": 30, "owned": False}, errors.JobFailedError, "exit code 124"),
        (("FAILED", 124), {}, errors.JobFailedError, "exit code 124"),
    ],
)
def test_a_job_that_left_no_word_in_the_store_is_explained_from_what_ray_knows(watched, end, fields, kind, words):
    deadline = {"deadline": watched.clock.time() + fields["deadline"]} if "deadline" in fields else {}
    watched.clock.after(5, lambda: watched.ray_job.end(*end))

    error = watched.error(**fields | deadline)

    assert type(error) is kind and words in error.message


def test_a_failed_command_gives_its_last_lines(watched):
    watched.ray_job.end("FAILED", 1, "\n".join(f"line {number}" for number in range(100)))

    assert watched.error(stored=False).traceback.splitlines() == [f"line {number}" for number in range(80, 100)]


def test_the_jobs_own_error_wins_over_what_ray_knows(watched):
    watched.files().write_error(errors.UserCodeError("KeyError: 'x'", rank=1, traceback="in training_step"))
    watched.ray_job.end("FAILED", 137)

    error = watched.error()

    assert (type(error), str(error)) == (errors.UserCodeError, "[rank 1] KeyError: 'x'\nin training_step")


def test_a_job_that_the_cluster_forgot_is_lost_unless_its_result_is_in_the_store(watched):
    watched.clock.after(100, watched.dashboard.jobs.clear)

    assert type(watched.error()) is errors.JobLostError
    watched.files().write_result("the result")
    assert watched.result() == "the result"


def test_a_result_that_has_gone_from_the_store_is_not_green(watched, tmp_path):
    watched.succeed(watched.ray_job)
    outcome = watched.watcher().poll()
    (tmp_path / "store/jobs/job/result.json").unlink()

    with pytest.raises(errors.JobFailedError, match="has gone from the store"):
        watched.job().conclude(outcome)


@pytest.mark.parametrize("fault", OUTAGES)
def test_outages_of_nine_minutes_are_waited_out_with_a_warning_a_minute(watched, fault):
    for start in (10, 600):
        watched.clock.after(start, lambda: watched.dashboard.fail(fault, seconds=540))
    watched.succeed_after(1200)

    assert watched.result() == "the result"
    assert 12 <= len(watched.log.having("is left running; still watching")) <= 18


@pytest.mark.parametrize("fault", OUTAGES)
def test_after_ten_minutes_of_outage_the_try_ends_and_leaves_the_job_for_the_next(watched, fault):
    watched.dashboard.fail(fault)

    error = watched.error()

    assert type(error) is errors.ClusterUnreachableError and error.retryable
    assert 600 <= watched.clock.now <= 630
    assert watched.files().stop_reason() is None and {method for method, _ in watched.dashboard.requests} == {"GET"}


def test_a_job_that_reports_is_watched_to_its_result_without_the_dashboard(watched):
    watched.dashboard.fail(502)
    for step in range(6):
        watched.clock.after(300 * step, lambda step=step: watched.report(step=step))
    watched.succeed_after(1800)

    assert watched.result() == "the result"
    assert watched.xcom[PROGRESS_KEY]["step"] == 5


def test_a_jobs_error_is_found_without_the_dashboard(watched):
    watched.dashboard.fail(502)
    watched.fail(watched.ray_job, errors.StallError("No progress."))

    assert type(watched.error()) is errors.StallError


def test_a_store_that_is_away_when_the_job_ends_is_not_taken_for_a_missing_result(watched):
    storage = watched.store.storage
    watched.succeed(watched.ray_job)
    storage.fault = lambda: throw(errors.StoreError("The store is away"))
    watched.clock.after(500, lambda: setattr(storage, "fault", None))

    assert watched.result() == "the result"
    assert watched.log.having("The store is away. Still watching.")


@pytest.mark.parametrize(("orphan_timeout", "longest"), [(3600, 70), (40, 10)])
def test_the_lease_is_renewed_in_good_time_and_carries_the_deadline(watched, orphan_timeout, longest):
    deadline, leases = watched.clock.time() + 5000, {}
    for second in range(1, 600):
        watched.clock.after(second, lambda: leases.setdefault(watched.files().lease(), watched.clock.now))
    watched.succeed_after(600)

    watched.result(orphan_timeout=orphan_timeout, deadline=deadline)

    assert max(later - earlier for earlier, later in pairwise([*leases.values(), 600])) <= longest
    assert watched.files().lease().deadline == deadline


def test_at_the_deadline_the_job_is_stopped_however_seldom_it_is_polled(watched):
    error = watched.error(deadline=watched.clock.time() + 1000, poll_interval=700)

    assert type(error) is errors.DeadlineError and "not confirmed" not in error.message
    assert (watched.ray_job.status, watched.clock.now) == ("STOPPED", pytest.approx(1001, abs=1))


def test_a_job_that_succeeded_by_the_deadline_keeps_its_result(watched):
    watched.succeed_after(99)

    assert watched.result(deadline=watched.clock.time() + 100, poll_interval=700) == "the result"


@pytest.mark.parametrize("trouble", ["the dashboard is down", "the job does not end"])
def test_a_stop_at_the_deadline_that_is_not_confirmed_is_said_so(watched, trouble):
    watched.ray_job.stops_in = math.inf
    watched.dashboard.fail(CUT if trouble == "the dashboard is down" else None)

    error = watched.error(deadline=watched.clock.time() + 100)

    assert type(error) is errors.DeadlineError and "Its stop is not confirmed" in error.message
    assert watched.files().stop_reason() == "Job job ran past the task's time limit"


def test_a_job_of_someone_else_is_left_running_at_the_deadline(watched):
    error = watched.error(stored=False, owned=False, deadline=watched.clock.time() + 100)
    watched.clock.sleep(60)

    assert (type(error), watched.ray_job.status) == (errors.DeadlineError, "RUNNING")


@pytest.mark.parametrize(
    ("wants", "fault", "words", "phase"),
    [
        ({"GPU": 1}, None, "It asks for 1 GPU; the cluster has 8 CPU.", "waiting for resources"),
        ({"unobtainium": 2}, 404, "It asks for 2 unobtainium.", "waiting for resources"),
        ({}, None, "The runtime environment is being set up.", "installing"),
    ],
)
def test_a_pending_job_says_what_it_waits_for_and_is_removed_at_startup_timeout(watched, wants, fault, words, phase):
    watched.ray_job.end("PENDING", message="The runtime environment is being set up.")
    watched.dashboard.fail(fault, containing="/nodes")

    error = watched.error(wants=wants, startup_timeout=1800)

    assert type(error) is errors.StartupTimeoutError and error.message.endswith(words)
    assert watched.ray_job.status == "FAILED" and 1800 < watched.clock.now < 1820
    notices = watched.log.having("has not started")
    assert notices[0] == f"[rayxla] The job has not started after 5 s. {words}" and 25 <= len(notices) <= 30
    assert watched.xcom[PROGRESS_KEY]["phase"] == phase


def test_startup_timeout_ends_with_the_wait(watched):
    watched.ray_job.status = "PENDING"
    watched.clock.after(50, lambda: setattr(watched.ray_job, "status", "RUNNING"))
    watched.succeed_after(500)

    assert watched.result(startup_timeout=60) == "the result"


def test_output_is_folded_by_phase_and_our_own_lines_stay_in_view(watched):
    bar = " 50%|#####     | 5/10 [00:01<00:01,  4.90it/s]"
    watched.print(f"{bar}\n\x1b[32mloading\x1b[0m 100%s\n[rayxla] Epoch 1.\n::endgroup::sly\n")
    watched.clock.after(10, lambda: (watched.report(), watched.print("step\nno newline")))
    watched.succeed_after(20)

    watched.result()

    assert watched.log == [
        *("::group::Job output: starting", "loading 100%s", "::endgroup::"),
        "[rayxla] Epoch 1.",
        *("::group::Job output: starting", "sly", "::endgroup::"),
        *("::group::Job output: training", "step", "no newline", "::endgroup::"),
    ]


def test_a_flood_of_output_is_never_fetched_whole(watched):
    watched.print(f"{'x' * 5000}\n" * 10_000 + "the last line\n")
    watched.succeed_after(3)

    watched.result()

    assert watched.log.having("prints faster than is copied here") and watched.log.count("the last line") == 1
    assert watched.dashboard.bytes_sent < len(watched.ray_job.output) / 4


def test_neither_the_log_route_nor_xcom_can_fail_a_job(watched):
    watched.dashboard.fail(500, containing="/logs")
    watched.xcom.fault = RuntimeError("the database is busy")
    watched.succeed_after(50)

    assert watched.result() == "the result"
    assert len(watched.log.having("Could not fetch the job's output")) == 1
    assert len(watched.log.having("Could not record progress in XCom: the database is busy")) == 1


def test_news_reaches_xcom_at_once_and_a_mere_heartbeat_seldom(watched):
    watcher = watched.watcher()

    def published(after, **progress):
        watched.clock.sleep(after)
        watched.report(**progress)
        watcher.poll()
        return watched.xcom[PROGRESS_KEY]["updated_at"] == watched.clock.time()

    news = {"step": 2, "checkpoint_uri": "s3://bucket/a.ckpt"}
    assert [published(0, step=1), published(1, **news), published(1, **news), published(30, **news)] == [1, 1, 0, 1]
    assert watched.xcom["checkpoint_uri"] == "s3://bucket/a.ckpt"


def test_the_last_report_is_published_even_if_it_came_during_the_last_poll(watched):
    watched.dashboard.fault = lambda method, path: watched.report(phase="done") or watched.succeed(watched.ray_job)

    watched.result()

    assert watched.xcom[PROGRESS_KEY]["phase"] == "done"
