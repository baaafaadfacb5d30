"""A job's driver with its real threads, on a simulated clock. Every moment in these tests is the simulated one."""

import math
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.protocol.job import JobResult, JobSpec
from tests.support.clock import ThreadedClock
from tests.support.simulation import Cluster, Values, throw


class Process(Cluster):
    """The process of one job. `ended` is its exit code and the moment, once it has exited."""

    ended = None

    def start(self, deadline=None, **limits):
        self.files().renew_lease(deadline and self.clock.time() + deadline)
        self.driver = Driver(
            self.files(), JobSpec("train", "job", {}, self.watch().task, **limits), self.clock, self.exit
        )
        self.driver.start()
        return self.driver

    def exit(self, code):
        self.ended = self.ended or (code, self.clock.now)
        self.clock.halt()
        raise SystemExit

    def ends_with(self, kind, at):
        """Let time pass, and give the message of the error that the job ended itself with."""
        self.clock.sleep(at + 10 - self.clock.now)
        assert self.ended == (1, pytest.approx(at + 1, abs=1))
        error = self.files().error()
        assert (type(error), self.files().result(), self.progress().phase) == (kind, None, "failed")
        return error.message

    def progress(self):
        return self.files().progress()

    def store_is_away(self, seconds, kind=errors.StoreError):
        self.store.storage.fault = lambda: throw(kind("The store is away."))
        self.clock.after(seconds, lambda: setattr(self.store.storage, "fault", None))


@pytest.fixture
def process(tmp_path, monkeypatch):
    report = threading.excepthook
    monkeypatch.setattr(threading, "excepthook", lambda end: end.exc_type is SystemExit or report(end))
    ray = SimpleNamespace(cluster_resources=lambda: {"CPU": 8, "GPU": 1}, available_resources=lambda: {"CPU": 3})
    monkeypatch.setitem(sys.modules, "ray", ray)
    process = Process(ThreadedClock(), tmp_path)
    yield process
    process.clock.halt()
    for thread in process.clock.threads():
        thread.join(30)


def test_a_result_is_stored_before_the_job_exits_with_zero(process):
    with suppress(SystemExit):
        process.start().succeed({"rows": 3})

    assert (process.ended[0], process.files().result(), process.files().error()) == (0, JobResult({"rows": 3}), None)
    assert process.progress().phase == "done"


def test_a_failure_is_stored_with_its_type_and_phase_and_not_printed(process, capsys):
    driver = process.start()
    driver.update(phase="training")

    with suppress(SystemExit):
        driver.fail(KeyError("the label"))

    assert process.ends_with(errors.UserCodeError, at=0) == "KeyError: 'the label'"
    assert process.progress().failed_in == "training"
    assert capsys.readouterr().out == "[rayxla] The job failed with UserCodeError.\n"


def test_a_job_that_nobody_watches_ends_itself(process):
    process.start(orphan_timeout=300)

    assert "unwatched for 300 s (orphan_timeout)" in process.ends_with(errors.OrphanedError, at=300)


def test_a_watcher_keeps_the_job_alive_however_seldom_it_is_told_to_poll(process):
    process.start(orphan_timeout=80)
    process.dashboard.add("job")
    watcher = Watcher(process.watch(orphan_timeout=80, poll_interval=3600), process.job(), Values())

    while process.clock.now < 400:
        assert watcher.poll() is None
        process.clock.sleep(watcher.delay())

    assert process.ended is None
    process.clock.sleep(80)
    assert type(process.files().error()) is errors.OrphanedError


def test_a_job_ends_itself_at_the_deadline_of_the_latest_lease(process):
    process.start(deadline=100)
    process.clock.sleep(50)
    process.files().renew_lease(process.clock.time() + 150)

    assert "execution_timeout" in process.ends_with(errors.DeadlineError, at=200)


def test_a_stop_in_the_store_ends_a_running_job(process):
    process.start()
    process.clock.sleep(101)
    process.files().request_stop("the task was cleared")

    assert process.ends_with(errors.JobStoppedError, at=105) == "Job job was stopped: the task was cleared."


def test_a_job_that_was_stopped_before_it_started_does_no_work(process):
    process.files().request_stop("the task was cleared")

    with pytest.raises(SystemExit):
        process.start()

    process.ends_with(errors.JobStoppedError, at=0)


def test_a_stall_counts_from_the_last_step_or_new_phase_and_says_where_it_is(process):
    driver = process.start(stall_timeout=100)
    driver.describe_stall = lambda: "Rank 1 fell behind."
    process.clock.after(90, lambda: driver.update(phase="training"))
    process.clock.after(180, driver.advanced)
    process.clock.after(250, lambda: driver.update(phase="training", step=1))

    message = process.ends_with(errors.StallError, at=280)

    assert message == "No progress for 100 s (stall_timeout) while training. Rank 1 fell behind."


def test_the_wait_for_workers_is_no_stall_says_what_is_missing_and_ends_at_startup_timeout(process, capsys):
    driver = process.start(startup_timeout=200, stall_timeout=20)
    process.clock.sleep(10)
    driver.wait_for({"CPU": 2, "GPU": 4})
    text = "The job asks for 2 CPU, 4 GPU; the cluster has 8 CPU, 1 GPU, of which free: 3 CPU. Missing: 3 GPU."
    process.clock.sleep(10)
    assert process.progress().detail == text

    assert process.ends_with(errors.StartupTimeoutError, at=210) == f"No workers after 200 s (startup_timeout). {text}"
    assert capsys.readouterr().out.count(f"[rayxla] Waiting for resources. {text}") == 3
    assert (process.progress().failed_in, process.progress().detail) == ("waiting for resources", text)


@pytest.mark.parametrize(
    ("cpus", "options", "phase"),
    [(3, {}, "starting"), (4, {}, "waiting for resources"), (4, {"called": "restarting", "held": True}, "restarting")],
)
def test_workers_for_which_there_is_room_are_starting_until_that_takes_too_long(process, cpus, options, phase):
    process.start().wait_for({"CPU": cpus}, **options)

    process.clock.sleep(50)
    assert process.progress().phase == phase
    process.clock.sleep(15)
    assert (process.progress().phase, f"asks for {cpus} CPU" in process.progress().detail) == (
        "waiting for resources",
        True,
    )


def test_each_wait_for_workers_has_the_whole_startup_timeout(process):
    driver = process.start(startup_timeout=100)
    driver.wait_for({"CPU": 2})
    process.clock.after(90, lambda: driver.update(phase="training"))
    process.clock.after(300, lambda: driver.wait_for({"CPU": 2}))

    process.ends_with(errors.StartupTimeoutError, at=400)


def test_news_is_written_within_seconds_and_a_heartbeat_tells_how_long_nothing_moved(process):
    started = process.clock.time()
    process.start().update(step=7)

    process.clock.sleep(3)
    assert (process.progress().step, process.progress().updated_at) == (7, started + 2)
    process.clock.sleep(20)
    assert (process.progress().updated_at, process.progress().advanced_at) == (started + 22, started)


def test_a_job_works_on_while_the_store_is_away_and_its_result_waits_for_it(process):
    driver = process.start()
    process.store_is_away(600)
    process.clock.sleep(100)

    with suppress(SystemExit):
        driver.succeed("the result")

    assert (process.ended[0], process.files().result()) == (0, JobResult("the result"))


@pytest.mark.parametrize(("kind", "seconds"), [(errors.StoreError, 600), (ValueError, 0)])
def test_a_result_that_cannot_be_stored_fails_the_job(process, capsys, kind, seconds):
    driver = process.start()
    process.store_is_away(math.inf, kind)

    with suppress(SystemExit):
        driver.succeed("the result")

    assert process.ended == (1, pytest.approx(seconds + 1, abs=1))
    assert "cannot write its outcome: The store is away." in capsys.readouterr().out


def test_a_failure_that_cannot_be_stored_is_printed_and_frees_the_workers_soon(process, capsys):
    driver = process.start()
    process.store_is_away(math.inf)

    with suppress(SystemExit):
        driver.fail(KeyError("the label"))

    assert process.ended == (1, pytest.approx(1, abs=1))
    assert "KeyError: 'the label'" in capsys.readouterr().out


def test_a_store_that_hangs_cannot_keep_a_job_alive(process):
    process.start(deadline=100)
    process.store.storage.fault = lambda: process.clock.sleep(math.inf)

    process.clock.sleep(300)

    assert process.ended == (1, pytest.approx(221, abs=1))


def test_a_job_warns_once_of_each_untested_version(process, monkeypatch, capsys):
    monkeypatch.setattr("airflow_provider_rayxla.devices.versions.installed", lambda names: {"ray": "2.70.0"})
    driver = process.start()
    driver.wait_for({"CPU": 1})
    assert "WARNING" not in capsys.readouterr().out

    driver.update(device="tpu")
    for _ in range(2):
        driver.wait_for({"TPU": 4})
        driver.warn_if_untested({"ray": "2.70.0", "lightning": "2.7.0", "torch-xla": "2.9.0"})

    assert [line for line in capsys.readouterr().out.splitlines() if "WARNING" in line] == [
        f"[rayxla] WARNING: airflow-provider-rayxla uses private names of {name} {found}, and has not been tested "
        f"with that. Run `rayxla check`, or install {name}=={tested}."
        for name, found, tested in (("ray", "2.70.0", "2.61.0"), ("lightning", "2.7.0", "2.6.6"))
    ]


def test_the_stores_errors_are_shown_once_a_minute_and_explain_an_orphans_end(process, capsys):
    process.start(orphan_timeout=100).update(step=1)
    process.store_is_away(99.9)

    process.clock.sleep(95)
    warning = "WARNING: The job cannot read its lease: The store is away. The job continues."
    assert capsys.readouterr().out.count(warning) == 2
    assert "The job cannot write its progress: The store is away." in process.ends_with(errors.OrphanedError, at=100)


def test_after_an_hour_progress_is_written_a_tenth_as_often_but_a_new_checkpoint_at_once(process):
    driver, written = process.start(orphan_timeout=9999), set()
    driver.started_at -= 3600
    for step in range(200):
        driver.update(step=step)
        process.clock.sleep(1)
        written.add(process.progress().updated_at)

    driver.update(checkpoint_uri="s3://bucket/a.ckpt")
    process.clock.sleep(3)

    assert (len(written), process.progress().checkpoint_uri) == (pytest.approx(10, abs=1), "s3://bucket/a.ckpt")
