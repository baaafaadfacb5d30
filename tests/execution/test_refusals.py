"""Gateways, rotated tokens and rate limits, on a simulated clock and network. None costs a healthy job."""

import email.utils
import io
import json
import time
import zipfile
from datetime import timedelta

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.execution.decision import Found
from airflow_provider_rayxla.execution.watcher import PROGRESS_KEY
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from tests.support.clock import Clock
from tests.support.dashboard import URL
from tests.support.simulation import SimulatedTask, Watched, throw

REFUSALS = [401, 403, 302]


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path)


@pytest.fixture(params=[False, True], ids=["blocking", "deferred"])
def task(tmp_path, monkeypatch, request):
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, request.param)

    def rotate():
        task.dashboard.token = "rotated"
        monkeypatch.setenv(
            "AIRFLOW_CONN_RAY_DEFAULT", json.dumps({"conn_type": "ray", "host": URL, "password": "rotated"})
        )

    task.rotate = rotate
    return task


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("status", REFUSALS)
def test_a_refusal_in_mid_run_is_named_and_waited_out(watched, status, stored):
    watched.clock.after(100, lambda: watched.dashboard.fail(status, seconds=500))
    watched.succeed_after(900)

    watched.result(stored=stored)

    assert watched.ray_job.status == "SUCCEEDED" and not watched.ray_job.stopping
    assert watched.log.having("redirect" if status == 302 else f"HTTP {status}")


@pytest.mark.parametrize("status", REFUSALS)
def test_a_job_that_reports_is_watched_through_any_refusal_and_a_silent_one_is_left_to_the_retry(watched, status):
    watched.dashboard.fail(status)
    for step in range(6):
        watched.clock.after(300 * step, lambda step=step: watched.report(step=step))

    error = watched.error()

    assert error.retryable and "left as it is, for the next try" in error.message
    assert 2100 <= watched.clock.now <= 2130
    assert watched.files().stop_reason() is None and {method for method, _ in watched.dashboard.requests} == {"GET"}


def test_a_sensor_with_a_wrong_token_fails_at_once(watched):
    watched.dashboard.fail(403)

    assert (type(watched.error(stored=False, owned=False)), watched.clock.now) == (errors.AuthenticationError, 0)


def test_a_rotated_token_is_read(task):
    task.jobs_take(2000)
    task.clock.after(100, task.rotate)

    task.run()

    assert task.dashboard.statuses() == ["SUCCEEDED"]
    assert len(task.log.having("HTTP 403")) == 1


def test_a_stop_takes_the_rotated_token_too(task):
    task.dashboard.fault = lambda method, path: task.rotate() if path.endswith("/stop") else None

    with pytest.raises(errors.DeadlineError) as raised:
        task.run(execution_timeout=timedelta(seconds=100))

    assert task.dashboard.statuses() == ["STOPPED"] and "not confirmed" not in raised.value.message


@pytest.mark.parametrize("kind", [errors.StoreAccessError, errors.ConfigurationError])
def test_a_store_that_refuses_for_a_while_stops_nothing_and_loses_no_result(watched, kind):
    storage = watched.store.storage
    watched.clock.after(50, lambda: setattr(storage, "fault", lambda: throw(kind("Refused."))))
    watched.clock.after(100, lambda: watched.ray_job.end("SUCCEEDED", 0))
    watched.clock.after(300, lambda: (setattr(storage, "fault", None), watched.files().write_result("the result")))

    assert watched.result() == "the result"
    assert watched.files().stop_reason() is None


def test_a_retry_that_is_refused_leaves_the_earlier_job_to_the_next(watched):
    watched.dashboard.fail(401, seconds=30)

    with pytest.raises(errors.ClusterUnreachableError, match="HTTP 401"):
        watched.job().find()
    assert watched.job().find() is Found.RUNNING


@pytest.mark.parametrize("as_date", [False, True])
def test_nothing_is_asked_before_retry_after_has_passed(watched, as_date):
    asked = []
    watched.dashboard.fault_headers = {
        "Retry-After": email.utils.formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    }
    watched.dashboard.fault = lambda method, path: asked.append(watched.clock.now) or (429 if len(asked) == 1 else None)
    watched.succeed_after(150)

    watched.result(orphan_timeout=80)

    assert 50 < asked[1] <= 120 and (as_date or asked[1] >= 100)


def test_a_submission_heeds_retry_after(watched):
    watched.dashboard.jobs.clear()
    watched.dashboard.fault_headers = {"Retry-After": "45"}
    watched.dashboard.fail(429, "POST", seconds=1)

    watched.job().submit({"entrypoint": "true"}, [])

    assert (watched.clock.now, [method for method, _ in watched.dashboard.requests]) == (45, ["GET", "POST"] * 2)


def test_code_travels_compressed_and_a_413_names_the_limit(watched, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n" * 100_000)
    archive = Archive.of({"a.py": tmp_path / "a.py"})
    watched.dashboard.fail(413, "PUT")

    with pytest.raises(errors.ConfigurationError, match=r"request of 1.\d KB with HTTP 413.*proxy-body-size"):
        watched.job("new").submit({}, [archive])

    assert zipfile.ZipFile(io.BytesIO(archive.compressed())).read("a.py") == (tmp_path / "a.py").read_bytes()


def test_a_line_of_five_megabytes_is_cut_and_copying_goes_on(watched):
    watched.print(f"before\n{'x' * 5_000_000}\n")
    watched.clock.after(3, lambda: watched.print("after\n"))
    watched.succeed_after(6)

    watched.result()

    assert [line for line in watched.log if not line.startswith("::")] == ["before", f"{'x' * 4000} [cut]", "after"]


def test_after_an_hour_xcom_gets_a_tenth_of_the_reports_but_a_new_checkpoint_at_once(watched):
    watcher, seen = watched.watcher(), set()
    watched.clock.sleep(3600)
    for step in range(100):
        watched.report(step=step)
        watcher.poll()
        seen.add(watched.xcom[PROGRESS_KEY]["step"])
        watched.clock.sleep(watcher.delay())
    for uri in ("s3://bucket/a.ckpt", "s3://bucket/b.ckpt"):
        watched.report(checkpoint_uri=uri)
        watcher.poll()
        assert watched.xcom["checkpoint_uri"] == uri

    assert len(seen) == 10
