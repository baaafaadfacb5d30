"""A job's surroundings without services: a clock, a dashboard, a store in a directory, and Airflow's part."""

import asyncio
import gc
import json
import threading
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import TaskDeferred

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.decorators.ray import RayFunctionOperator
from airflow_provider_rayxla.execution import task_instance, task_try
from airflow_provider_rayxla.execution.job import Job
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.hooks import ray as ray_hook
from airflow_provider_rayxla.jobs.address import Dashboard
from airflow_provider_rayxla.jobs.client import JobsClient
from airflow_provider_rayxla.operators import base
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.task import TaskRef, Watch
from airflow_provider_rayxla.sensors import job as sensor
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.triggers import job as trigger
from airflow_provider_rayxla.triggers import timing
from tests.support.clock import Clock
from tests.support.dashboard import TOKEN, URL, FakeDashboard

WHERE = {"dag_id": "dag", "run_id": "run", "task_id": "task", "map_index": -1}


class Killed(BaseException):
    """The end of a process by SIGKILL, which no handler sees."""


def throw(error):
    raise error


def as_stored(value):
    return json.loads(json.dumps(value, allow_nan=False))


class Log(list):
    def info(self, message, *args):
        self.append(message % args)

    warning = debug = info

    def having(self, words):
        return [line for line in self if words in line]


class Values(dict):
    """XCom or the task's state store. Set `fault` to an error for every write to raise."""

    fault = None

    def set(self, key, value):
        if self.fault:
            raise self.fault
        self[key] = as_stored(value)


class FaultyStorage(Storage):
    """Set `fault` to a function that is called before each read and write, to raise or to hang."""

    fault = None

    def read(self, uri):
        self.fault and self.fault()
        return super().read(uri)

    def write(self, uri, data):
        self.fault and self.fault()
        super().write(uri, data)


class Cluster:
    """What execution/ is given: for the tests of a `Job` and a `Watcher`."""

    def __init__(self, clock, folder):
        self.clock, self.dashboard, self.log = clock, FakeDashboard(clock), Log()
        self.store = Store(FaultyStorage(), str(folder / "store"))

    def files(self, job_id="job"):
        return JobFiles(self.store, job_id)

    def job(self, job_id="job", *, stored=True, token=TOKEN):
        client = JobsClient(Dashboard(URL, token), self.dashboard)
        return Job(job_id, client, self.files(job_id) if stored else None, self.log, self.clock)

    def watch(self, *, stored=True, **fields):
        store = self.store.root if stored else None
        return Watch("job", "ray_default", TaskRef(**WHERE), self.clock.time(), store=store, **fields)

    def succeed(self, job, value="the result"):
        """End a job that is still running as its driver would."""
        if job.status == "RUNNING":
            self.files(job.job_id).write_result(value)
            job.end("SUCCEEDED", 0)

    def fail(self, job, error):
        self.files(job.job_id).write_error(error)
        job.end("FAILED", 1)


class Watched(Cluster):
    """A cluster with one job, `ray_job`, that runs until the test ends it."""

    def __init__(self, folder):
        super().__init__(Clock(), folder)
        self.ray_job, self.xcom = self.dashboard.add("job"), Values()

    def watcher(self, stored=True, **fields):
        return Watcher(self.watch(stored=stored, **fields), self.job(stored=stored), self.xcom)

    def result(self, **fields):
        watcher = self.watcher(**fields)
        while (outcome := watcher.poll()) is None:
            self.clock.sleep(watcher.delay())
        return watcher.job.conclude(outcome)

    def error(self, **fields):
        with pytest.raises(errors.RayXLAError) as raised:
            self.result(**fields)
        return raised.value

    def succeed_after(self, seconds, value="the result"):
        self.clock.after(seconds, lambda: self.succeed(self.ray_job, value))

    def print(self, text):
        self.ray_job.output += text

    def report(self, phase="training", **fields):
        now = self.clock.time()
        self.files().write_progress(Progress(phase=phase, updated_at=now, advanced_at=now, **fields))


def work(value=None):
    return value


class SimulatedTask(Cluster):
    """One task instance. Airflow builds the operators and triggers, so they get the clock through their modules."""

    def __init__(self, clock, folder, monkeypatch, deferrable):
        super().__init__(clock, folder)
        self.folder, self.deferrable, self.dag_file = folder, deferrable, folder / "dag.py"
        self.xcom, self.state_store = Values(), Values()
        self.state, self.try_number, self.max_tries, self.running = None, 0, 9, None
        self._install(monkeypatch)

    def _install(self, monkeypatch):
        clock, open_job, yield_to_others = self.clock, task_instance.open_job, asyncio.sleep

        async def sleep(seconds):
            clock.sleep(seconds)
            await yield_to_others(0)

        class Event(threading.Event):
            def wait(self, timeout):
                clock.sleep(timeout)

        def states(dag_id, map_index, task_ids, run_ids):
            return {run_ids[0]: {task_ids[0]: self.state}}

        xcom = SimpleNamespace(
            get_one=lambda key, **_: self.xcom.get(key), set=lambda key, value, **_: self.xcom.set(key, value)
        )
        monkeypatch.setenv("AIRFLOW_CONN_RAY_DEFAULT", json.dumps({"conn_type": "ray", "host": URL, "password": TOKEN}))
        monkeypatch.setattr(ray_hook, "_shared_client", lambda dashboard: JobsClient(dashboard, self.dashboard))
        monkeypatch.setattr(task_instance, "XCom", xcom)
        monkeypatch.setattr(task_instance, "RuntimeTaskInstance", SimpleNamespace(get_task_states=states))
        monkeypatch.setattr(task_try, "Event", Event)
        monkeypatch.setattr(asyncio, "sleep", sleep)
        for module in (task_instance, task_try):
            monkeypatch.setattr(module, "open_job", lambda watch, log: replace(open_job(watch, log), clock=clock))
        for module in (base, sensor, timing):
            monkeypatch.setattr(module, "time", clock)
        for logs in (BaseOperator, trigger.RayJobTrigger):
            monkeypatch.setattr(logs, "log", self.log)

    def jobs_take(self, seconds):
        """Every job from now on succeeds after `seconds`, with its own id as its result."""
        self.dashboard.on_submit = lambda job: self.clock.after(seconds, lambda: self.succeed(job, job.job_id))

    def run(self, operator=None, **arguments):
        """The next try, to its end. By default the task is `@task.ray` of `work`."""
        deferred = self.start(operator, **arguments)
        if not isinstance(deferred, TaskDeferred):
            return deferred
        return self.resume(self.fire(self.load_trigger(deferred.trigger.serialize()[1])))

    def start(self, operator=None, **arguments):
        """Begin the next try. Gives its result, or the `TaskDeferred` that it raised."""
        if operator is None:
            operator, arguments = RayFunctionOperator, {"python_callable": work, "store": self.store.root, **arguments}
        self._build = lambda: operator(task_id="task", deferrable=self.deferrable, **arguments)
        self.try_number += 1
        self.xcom.clear()
        self.state, self.running = "running", self._build()
        try:
            return self.running.execute(self._context())
        except TaskDeferred as deferred:
            return deferred

    def load_trigger(self, keywords):
        self.state, self.running = "deferred", trigger.RayJobTrigger(**as_stored(keywords))
        return self.running

    def fire(self, loaded):
        async def events():
            return [event async for event in loaded.run()]

        frozen = gc.get_freeze_count()
        (event,) = asyncio.run(events())
        # Here and not in one test, since only the first trigger of a process might do it.
        assert gc.get_freeze_count() <= frozen, "the trigger changed the collector, which other providers share"
        return as_stored(event.payload)

    def resume(self, event):
        self.state, self.running = "running", self._build()
        return self.running.execute_complete(self._context(), event)

    def clear(self):
        self.state, self.max_tries = None, self.max_tries + self.try_number

    def _context(self):
        counts = {"try_number": self.try_number, "max_tries": self.max_tries}
        return {
            "ti": SimpleNamespace(**WHERE, **counts, xcom_push=self.xcom.set),
            "dag": SimpleNamespace(fileloc=str(self.dag_file)),
            "dag_run": SimpleNamespace(logical_date=None, run_after=datetime(2026, 1, 1, tzinfo=UTC)),
            "task_state_store": self.state_store,
        }
