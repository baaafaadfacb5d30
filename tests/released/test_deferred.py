"""Airflow is upgraded while a task is deferred. Its job runs the released package, from the recorded archive."""

import asyncio
import copy
import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_rayxla import open_dataset
from airflow_provider_rayxla.errors import ConfigurationError, UserCodeError
from tests.released import cases
from tests.released.result_keys import missing_keys
from tests.released.surface import resolve
from tests.released.task_instance import TaskInstance, connections
from tests.support import data
from tests.support.waiting import wait_for

JOBS = cases.recorded("jobs")


def submit_as_released(s3, cluster, recorded, gate):
    """Repeat the release's writes and requests. The job waits for the file `gate` before its entrypoint starts."""
    request = copy.deepcopy(recorded["request"])
    environment = request["runtime_env"]
    for uri in filter(None, [environment.get("working_dir"), *environment.get("py_modules", ())]):
        name = uri.removeprefix("gcs://")
        archive = (cases.RECORDED / "packages" / name).read_bytes()
        cluster.api.put(f"/api/packages/gcs/{name}", content=archive).raise_for_status()
        if uri == environment.get("working_dir"):
            data.put(s3, f"{cases.STORE}/code/{name.removeprefix('_ray_pkg_')}", archive)
    for name, document in recorded["files"].items():
        data.put(s3, f"{cases.STORE}/jobs/{request['submission_id']}/{name}", json.dumps(document).encode())
    environment["env_vars"]["AWS_ENDPOINT_URL_S3"] = s3.endpoint
    request["entrypoint"] = f"until [ -e {shlex.quote(str(gate))} ]; do sleep 0.2; done; {request['entrypoint']}"
    cluster.api.post("/api/jobs/", json=request).raise_for_status()


async def first_event(trigger):
    async with asyncio.timeout(400):
        return (await anext(trigger.run())).payload


@pytest.fixture
def upgrade(s3, ray_cluster, tmp_path):
    """`upgrade(name)` takes a case from its released deferral to its result under this code."""
    folder, gate = cases.lay_out(s3, tmp_path), tmp_path / "gate"

    def jobs_of(name):
        jobs = ray_cluster.api.get("/api/jobs/").json()
        return {job["submission_id"]: job["status"] for job in jobs if _run_id(job) == name}

    def run(name):
        recorded, (kind, arguments) = JOBS[name], cases.JOBS[name]
        job_id, deferral = recorded["request"]["submission_id"], copy.deepcopy(recorded["deferral"])
        deferral["kwargs"]["watch"]["submitted_at"] = time.time()
        submit_as_released(s3, ray_cluster, recorded, gate)
        wait_for(lambda: jobs_of(name) == {job_id: "RUNNING"}, "the released job to run")

        retry = TaskInstance(folder, name, recorded["state"], try_number=2)
        retry.defer(cases.operator(kind, arguments))
        assert (retry.xcom["job_id"], jobs_of(name)) == (job_id, {job_id: "RUNNING"})

        instance = TaskInstance(folder, name, recorded["state"])
        instance.xcom.update(recorded["xcom"])
        with instance.running(), ThreadPoolExecutor() as triggerer:
            event = triggerer.submit(asyncio.run, first_event(resolve(deferral["trigger"])(**deferral["kwargs"])))
            wait_for(lambda: "rayxla_progress" in instance.xcom or event.done(), "the trigger's first look")
            assert not event.done(), event.result()
            gate.touch()
        result = instance.resume(cases.operator(kind, arguments), deferral["method"], event.result())

        assert jobs_of(name) == {job_id: "SUCCEEDED"}
        assert instance.xcom["rayxla_progress"]["phase"] == "done"
        if kind != "task.ray":
            assert (missing_keys(kind, result), result["job_id"]) == (set(), job_id)
        return SimpleNamespace(result=result, folder=folder)

    with connections(s3, ray_cluster):
        yield run
    gate.touch()


def _run_id(job):
    return (job["metadata"] or {}).get("airflow_run_id")


def test_a_released_preprocessing_job_finishes_its_task_and_todays_readers_confirm_its_dataset(upgrade):
    done = upgrade("preprocess a fit")

    dataset = open_dataset(done.result, aws_conn_id="aws_default")
    rows = [row for split in ("train", "val") for row in dataset.to_arrow(split).to_pylist()]
    assert sorted((row["id"], row["y"]) for row in rows) == [(id, id * 7 % 11 - 10) for id in range(60)]
    assert (done.result["cache"], done.result["files_processed"]) == ("miss", 3)
    kind, arguments = cases.JOBS["preprocess a fit"]
    again = TaskInstance(done.folder, "next day").execute(cases.operator(kind, {**arguments, "deferrable": False}))
    assert open_dataset(again, aws_conn_id="aws_default").record.splits == dataset.record.splits


@pytest.mark.long
def test_a_released_training_job_finishes_its_task(upgrade):
    result = upgrade("train").result

    assert result["run_uri"] == JOBS["train"]["state"]["rayxla_job"]["memo"]["run_uri"]
    assert (result["step"], result["metrics"]) == (12, pytest.approx(cases.TRAINED["metrics"], rel=1e-4))


@pytest.mark.long
def test_a_released_evaluation_job_finishes_its_task(upgrade):
    result = upgrade("evaluate").result

    assert (result["rows"], result["metrics"]) == (11, pytest.approx(cases.TRAINED["metrics"], rel=1e-4))


@pytest.mark.long
def test_a_released_job_that_fails_gives_its_task_the_error_and_no_retry(upgrade):
    """The sample's model cannot predict."""
    with pytest.raises(ConfigurationError, match="requires `forward` method") as raised:
        upgrade("predict")

    assert isinstance(raised.value, AirflowFailException)


@pytest.mark.long
def test_a_released_function_finishes_its_task(upgrade):
    assert upgrade("function").result == {"text": "day day 2030-01-01"}


def resumed_by_released_event(folder, job_id, outcome):
    """A training task whose trigger fired before the upgrade. The job's files are those of the sample store."""
    record = {**cases.UNFINISHED, "watch": {**cases.UNFINISHED["watch"], "job_id": job_id}}
    operator, event = cases.operator(cases.TRAIN, cases.TRAINING), {"watch": record["watch"], "outcome": outcome}
    return TaskInstance(folder, "fired", {"rayxla_job": record}).resume(operator, "execute_complete", event)


def test_an_event_of_the_released_trigger_gives_the_released_jobs_result(s3, ray, tmp_path):
    folder, outcome = cases.lay_out(s3, tmp_path), {"succeeded": True, "error": None}

    result = resumed_by_released_event(folder, cases.TRAINED["job_id"], outcome)

    assert {key: result[key] for key in cases.TRAINED} == cases.TRAINED


def test_an_event_of_the_released_trigger_gives_the_released_jobs_error(s3, ray, tmp_path):
    folder, outcome = cases.lay_out(s3, tmp_path), {"succeeded": False, "error": None}

    with pytest.raises(UserCodeError, match="InterruptedError"):
        resumed_by_released_event(folder, cases.UNFINISHED["watch"]["job_id"], outcome)
