"""Submitting, finding and stopping a job, on a simulated clock and network."""

import itertools
import math
import threading

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.execution.decision import Found
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from tests.support.clock import Clock
from tests.support.proxy import CUT, HANG, LOSE_REPLY
from tests.support.simulation import Cluster, throw

OUTAGES = [502, 503, 429, 404, CUT, HANG, LOSE_REPLY]
SUBMIT = ("POST", "/api/jobs/")


@pytest.fixture
def cluster(tmp_path):
    return Cluster(Clock(), tmp_path)


@pytest.fixture
def submit(cluster, tmp_path):
    (code := tmp_path / "code.py").write_text("")
    archive = Archive.of({"code.py": code})
    request = {"entrypoint": "true", "runtime_env": {"working_dir": archive.package_uri}}
    return lambda **options: cluster.job(**options).submit(request, [archive])


@pytest.mark.parametrize("fault", [502, CUT, LOSE_REPLY])
def test_whichever_requests_fail_the_job_is_submitted_once(cluster, submit, fault):
    dashboard = cluster.dashboard
    for failing in itertools.product([None, fault], repeat=6):
        dashboard.jobs, dashboard.packages, submitted, faults = {}, set(), [], iter(failing)
        dashboard.on_submit, cluster.clock.now = submitted.append, 0
        dashboard.fault = lambda method, path: next(faults, None)  # noqa: B023

        submit()

        assert [job.job_id for job in submitted] == ["job"], failing


def test_a_submit_that_arrives_late_is_not_taken_for_a_refusal(cluster, submit):
    def overtaken(method, path):
        if method == "POST":
            cluster.dashboard.add("job")
            return 400
        return None

    cluster.dashboard.fault = overtaken

    submit()

    assert cluster.dashboard.requests.count(SUBMIT) == 1


@pytest.mark.parametrize("fault", OUTAGES)
def test_a_submit_waits_out_an_outage_with_one_warning(cluster, submit, fault):
    cluster.dashboard.fail(fault, seconds=550)

    submit()

    assert cluster.dashboard.statuses() == ["RUNNING"]
    assert len(cluster.log.having("Trying again for up to 600 s")) == 1


def test_a_submit_gives_up_after_ten_minutes_of_outage(cluster, submit):
    cluster.dashboard.fail(CUT)

    with pytest.raises(errors.ClusterUnreachableError, match="No answer from"):
        submit()

    assert 600 < cluster.clock.now <= 605


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (400, errors.ConfigurationError, "rejected the request with HTTP 400: the gateway says no"),
        (413, errors.ConfigurationError, "HTTP 413"),
        (302, errors.ConfigurationError, "redirect"),
        (401, errors.AuthenticationError, "Check the token"),
    ],
)
def test_a_refused_submit_is_not_repeated(cluster, submit, status, kind, words):
    cluster.dashboard.fail(status, "POST")

    with pytest.raises(kind, match=words):
        submit()

    assert cluster.dashboard.requests.count(SUBMIT) == 1


def test_a_missing_token_is_named(submit):
    with pytest.raises(errors.AuthenticationError, match="Put the cluster's auth token in the connection's Password"):
        submit(token=None)


@pytest.mark.parametrize(
    ("status", "in_store", "found"),
    [
        ("PENDING", "nothing", Found.RUNNING),
        ("RUNNING", "nothing", Found.RUNNING),
        ("RUNNING", "stop", Found.STOPPING),
        ("RUNNING", "error", Found.ENDED),
        ("RUNNING", "result", Found.SUCCEEDED),
        ("SUCCEEDED", "nothing", Found.ENDED),
        ("STOPPED", "stop", Found.ENDED),
        ("FAILED", "result", Found.SUCCEEDED),
        (None, "nothing", Found.ENDED),
        (None, "result", Found.SUCCEEDED),
        ("SUCCEEDED", "no store", Found.SUCCEEDED),
        ("RUNNING", "no store", Found.RUNNING),
        ("FAILED", "no store", Found.ENDED),
        (None, "no store", Found.ENDED),
    ],
)
def test_an_earlier_job_is_judged_by_the_store_first_and_then_by_ray(cluster, status, in_store, found):
    files = cluster.files()
    if status:
        cluster.dashboard.add("job", status=status)
    writes = {
        "stop": lambda: files.request_stop("why not"),
        "error": lambda: files.write_error(errors.StallError("")),
        "result": lambda: files.write_result(None),
    }
    writes.get(in_store, lambda: None)()

    assert cluster.job(stored=in_store != "no store").find() is found


def test_a_job_that_succeeds_while_it_is_looked_for_has_succeeded(cluster):
    job = cluster.dashboard.add("job")
    cluster.dashboard.fault = lambda method, path: cluster.succeed(job)

    assert cluster.job().find() is Found.SUCCEEDED


@pytest.mark.parametrize("fault", OUTAGES)
def test_a_job_that_cannot_be_seen_is_never_taken_for_ended(cluster, fault):
    cluster.dashboard.add("job")
    cluster.dashboard.fail(fault, seconds=900)

    with pytest.raises(errors.ClusterUnreachableError):
        cluster.job().find()
    assert cluster.job().find() is Found.RUNNING


def test_a_stop_returns_once_the_job_and_its_actors_are_gone(cluster):
    job = cluster.dashboard.add("job", stops_in=20, actors=2, actors_go_in=30)

    cluster.job().stop("the task was cleared")

    assert not job.alive
    assert cluster.files().stop_reason() == "the task was cleared"
    assert cluster.log == ["[rayxla] Stopping job job: the task was cleared.", "[rayxla] Job job has stopped."]


def test_a_job_that_ray_does_not_know_yet_finds_the_stop_in_the_store(cluster):
    cluster.job().stop("the task was cleared")

    assert (cluster.files().stop_reason(), cluster.log) == ("the task was cleared", [])


@pytest.mark.parametrize("fault", OUTAGES)
def test_a_stop_is_repeated_until_it_is_confirmed(cluster, fault):
    job = cluster.dashboard.add("job")
    cluster.dashboard.fail(fault, "POST", seconds=100)

    cluster.job().stop("why not")

    assert job.status == "STOPPED"


@pytest.mark.parametrize(
    ("fields", "fault", "words"),
    [
        ({"stops_in": math.inf}, None, "still RUNNING after it was told to stop"),
        ({"actors": 2, "actors_go_in": math.inf}, None, "has ended, but 2 of its actors still run"),
        ({}, CUT, "No answer from"),
    ],
)
def test_a_stop_that_is_not_confirmed_in_time_is_an_error(cluster, fields, fault, words):
    cluster.dashboard.add("job", **fields)
    cluster.dashboard.fail(fault)

    with pytest.raises(errors.ClusterUnreachableError, match=words):
        cluster.job().stop("why not", 30)

    assert 30 <= cluster.clock.now <= 35
    assert not cluster.log.having("has stopped")


def test_a_pending_job_is_taken_out_of_the_queue_by_one_helper(cluster):
    job = cluster.dashboard.add("job", status="PENDING")

    cluster.job().stop("why not")

    assert (job.status, list(cluster.dashboard.helpers)) == ("FAILED", ["cancel-job"])


def test_a_job_that_starts_just_after_it_missed_the_stop_is_told_again(cluster):
    job = cluster.dashboard.add("job", status="PENDING")
    cluster.clock.after(0.5, lambda: setattr(job, "status", "RUNNING"))

    cluster.job().stop("why not")

    assert (job.status, cluster.dashboard.helpers) == ("STOPPED", {})


def test_a_stop_works_through_a_gateway_that_has_only_the_jobs_api(cluster):
    cluster.dashboard.add("job")
    cluster.dashboard.fail(404, containing="/api/v0/")

    cluster.job().stop("why not")

    assert cluster.log.having("Could not list the workers") and cluster.log.having("has stopped")


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
def test_a_store_in_trouble_does_not_keep_a_job_from_being_stopped(cluster, trouble):
    job, released = cluster.dashboard.add("job"), threading.Event()
    cluster.store.storage.fault = released.wait if trouble == "hangs" else lambda: throw(errors.StoreError("away"))

    cluster.job().stop("why not", 1)

    released.set()
    assert job.status == "STOPPED"
