"""Waiting for someone else's job, on a simulated clock and network."""

import asyncio
from datetime import timedelta

import pytest
from airflow.sdk.bases import sensor as airflow_sensor
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from airflow_provider_rayxla import RayJobSensor, errors
from tests.support.clock import Clock
from tests.support.simulation import SimulatedTask


@pytest.fixture(params=["blocking", "deferred"])
def task(request, tmp_path, monkeypatch):
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=request.param == "deferred")
    monkeypatch.setattr(airflow_sensor, "time", task.clock)
    task.ray_job = task.dashboard.add("job", output="working\n")
    return task


def test_a_sensor_succeeds_with_the_job_and_shows_its_output(task):
    task.clock.after(100, lambda: task.ray_job.end("SUCCEEDED", 0))

    task.run(RayJobSensor, job_id={"job_id": "job"})

    assert 100 <= task.clock.now <= 105 and task.log.count("working") == 1


def test_a_sensor_fails_for_good_with_the_exit_code_and_the_last_lines(task):
    task.clock.after(100, lambda: task.ray_job.end("FAILED", 78, "out of cheese"))

    with pytest.raises(errors.JobFailedError) as raised:
        task.run(RayJobSensor, job_id="job")

    assert isinstance(raised.value, AirflowFailException)
    assert str(raised.value) == "Job job failed with exit code 78.\nout of cheese"


def test_a_sensor_that_cannot_reach_the_cluster_is_retried(task):
    task.dashboard.fail(502)

    with pytest.raises(errors.ClusterUnreachableError) as raised:
        task.run(RayJobSensor, job_id="job")

    assert not isinstance(raised.value, AirflowFailException)


def test_a_sensor_that_times_out_leaves_the_job_alone(task):
    with pytest.raises(AirflowSensorTimeout):
        task.run(RayJobSensor, job_id="job", timeout=timedelta(minutes=5))

    assert 300 <= task.clock.now <= 305
    assert {method for method, _ in task.dashboard.requests} == {"GET"}


@pytest.mark.parametrize("task", ["deferred"], indirect=True)
def test_marking_a_sensor_leaves_the_job_alone(task):
    trigger = task.load_trigger(task.start(RayJobSensor, job_id="job").trigger.serialize()[1])
    task.state = "failed"

    asyncio.run(trigger.on_kill())

    assert task.ray_job.status == "RUNNING"
