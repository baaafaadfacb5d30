"""What only a deferred task meets. tests/execution/test_task_try.py runs whole tries through the trigger."""

import asyncio
import gc
import os
import signal
import sys
import threading

import pytest

from airflow_provider_rayxla import errors
from tests.support.clock import Clock
from tests.support.simulation import Killed, SimulatedTask, throw


@pytest.fixture
def task(tmp_path, monkeypatch):
    """A task that has deferred. `keywords` are its trigger's, and `ray_job` is its job."""
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=True)
    _, task.keywords = task.start().trigger.serialize()
    (task.ray_job,) = task.dashboard.jobs.values()
    return task


def finish(task, after):
    task.clock.after(after, lambda: task.succeed(task.ray_job))
    return task.resume(task.fire(task.load_trigger(task.keywords)))


def kill(task, state):
    trigger = task.load_trigger(task.keywords)
    task.state = state
    asyncio.run(trigger.on_kill())


def test_a_trigger_that_moves_to_another_triggerer_shows_each_line_once(task):
    task.ray_job.output = "before\n"
    task.clock.after(10, lambda: throw(Killed()))
    with pytest.raises(Killed):
        task.fire(task.load_trigger(task.keywords))
    kill(task, "deferred")
    task.ray_job.output += "after\n"

    assert finish(task, after=50) == "the result"
    assert (task.log.count("before"), task.log.count("after")) == (1, 1)
    assert task.log.having("is left running")


@pytest.mark.parametrize("status", ["RUNNING", "PENDING"])
@pytest.mark.parametrize(
    ("state", "reason"), [(None, "cleared"), ("failed", "marked failed"), ("success", "marked success")]
)
def test_clearing_or_marking_the_task_stops_its_job(task, status, state, reason):
    task.ray_job.status = status

    kill(task, state)

    assert not task.ray_job.alive and task.log.having("has stopped")
    assert task.files(task.ray_job.job_id).stop_reason() == f"the task was {reason}"


def test_a_stop_is_confirmed_although_the_triggerer_keeps_cancelling(task):
    trigger, released = task.load_trigger(task.keywords), threading.Event()
    task.state, task.dashboard.fault = "failed", lambda method, path: None if released.wait(30) else 502

    async def cancel_thrice():
        stopping = asyncio.create_task(trigger.on_kill())
        for _ in range(3):
            await asyncio.sleep(0)
            stopping.cancel()
        released.set()
        await stopping

    asyncio.run(cancel_thrice())

    assert task.log.having("has stopped")


def test_a_trigger_that_has_fired_stops_nothing_when_it_is_removed(task):
    task.succeed(task.ray_job)
    task.fire(trigger := task.load_trigger(task.keywords))
    task.state = "scheduled"

    asyncio.run(trigger.on_kill())

    assert task.files(task.ray_job.job_id).stop_reason() is None


@pytest.mark.parametrize(("ahead", "held"), [(0, 8), (3600, 60)])
def test_an_early_event_is_held_for_a_heartbeat_but_not_for_a_worker_whose_clock_is_wrong(task, ahead, held):
    task.keywords["not_before"] += ahead
    task.succeed(task.ray_job)

    task.fire(task.load_trigger(task.keywords))

    assert task.clock.now == held


def test_a_connection_may_be_missing_for_a_moment_but_not_for_good(task, monkeypatch):
    name = "AIRFLOW_CONN_RAY_DEFAULT"
    connection = os.environ[name]
    monkeypatch.delenv(name)
    with pytest.raises(errors.ConfigurationError, match="no connection 'ray_default'"):
        task.fire(task.load_trigger(task.keywords))

    task.clock.after(20, lambda: monkeypatch.setenv(name, connection))

    assert finish(task, after=50) == "the result"


def test_the_triggerers_process_is_left_as_it_was(task, monkeypatch):
    changes = []
    setters = {gc: "freeze unfreeze disable set_threshold", sys: "setswitchinterval", signal: "signal"}
    loaded = task.load_trigger(task.keywords)
    task.clock.after(50, lambda: task.succeed(task.ray_job))

    async def watch():
        with monkeypatch.context() as patch:
            for module, names in setters.items():
                for name in names.split():
                    patch.setattr(module, name, lambda *args, name=name: changes.append(name))
            return [event async for event in loaded.run()]

    assert len(asyncio.run(watch())) == 1
    assert changes == []


@pytest.mark.parametrize("actor", ["MapWorker(MapBatches(PredictingActor))", "PredictingActor", "PreemptionWatcher"])
def test_rays_false_alarm_about_an_actors_arguments_is_left_out_of_the_log(task, actor):
    alarm = f"core_worker.cc:2: Actor with class name: '{actor}' has constructor arguments in the object store"
    task.ray_job.output = f"[E 1 1] {alarm}\n[E 1 1] core_worker.cc:9: a real error\n"

    assert finish(task, after=50) == "the result"
    assert task.log.having("a real error") and not task.log.having("constructor arguments")
