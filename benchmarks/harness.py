"""Real services for the benchmarks, and a way to time an operator without a scheduler's own delays."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.airflow import AirflowInstance
from airflow_provider_rayxla.local.isolation import GUARDS, is_foreign
from airflow_provider_rayxla.local.ray import RayCluster
from airflow_provider_rayxla.local.s3 import S3Server
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.task import Record, TaskRef, Watch
from airflow_provider_rayxla.store.backends.storage import Storage

CODE = Path(__file__).parent / "code"
# `make bench` installs astro-provider-ray here, apart from the environment, since it too registers the type `ray`.
ASTRO = Path(__file__).parents[1] / ".tools" / "astro"
TASK = TaskRef("bench", "", "task")


class Quiet:
    """A log and an XCom that keep nothing."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def report(what, ours, baseline, reach, unit="s"):
    def show(values):
        return f"{statistics.median(values):,.2f} {unit} ({min(values):,.2f} to {max(values):,.2f})"

    ratio = baseline and statistics.median(ours) / statistics.median(baseline)
    against = f" against {show(baseline)}; ratio {ratio:.3g}" if baseline else ""
    print(f"{what}: {show(ours)}{against}; reach: {reach}", flush=True)


class Bench(ExitStack):
    def __init__(self, folder, rounds):
        super().__init__()
        self.folder, self.rounds = folder, rounds
        self.poll_seconds = 0.25

    def __enter__(self):
        for name in list(filter(is_foreign, os.environ)):
            del os.environ[name]
        self.s3 = self.enter_context(S3Server(self.folder / "s3"))
        if self.s3.kind != "seaweedfs":
            self.close()
            sys.exit("The benchmarks need SeaweedFS (`weed` on PATH): moto is far too slow to measure against.")
        stack.create_buckets(self.s3)
        self.storage = Storage(self.s3.client)
        connection = {"conn_type": "aws", "extra": {"endpoint_url": self.s3.endpoint, "region_name": self.s3.region}}
        os.environ.update(
            {**GUARDS, **self.s3.credentials_env},
            AIRFLOW_HOME=str(self.folder / "airflow"),
            AIRFLOW__LOGGING__LOGGING_LEVEL="ERROR",
            AIRFLOW_CONN_AWS_DEFAULT=json.dumps(connection),
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            RAYXLA_CACHE_DIR=str(self.folder / "node"),
        )
        return self

    def new_store(self):
        return f"s3://{stack.STORE_BUCKET}/{uuid.uuid4().hex[:8]}"

    def remove(self, prefix):
        self.storage.delete([entry.uri for entry in self.storage.list(f"{prefix}/")])

    @contextmanager
    def cluster(self, **options):
        environment = {**self.s3.credentials_env, "RAYXLA_CACHE_DIR": str(self.folder / "node")}
        with RayCluster(self.folder / uuid.uuid4().hex[:6], env=environment, **options) as self.ray:
            os.environ["AIRFLOW_CONN_RAY_DEFAULT"] = json.dumps(
                {"conn_type": "ray", "host": self.ray.url, "password": self.ray.token}
            )
            yield self.ray

    @contextmanager
    def polling_every(self, seconds):
        before, self.poll_seconds = self.poll_seconds, seconds
        yield
        self.poll_seconds = before

    @contextmanager
    def airflow(self, **settings):
        """With the DAGs in `dags/`, and the intervals that Airflow has by default."""
        env = {
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "1",
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "5",
            "AIRFLOW__TRIGGERER__JOB_HEARTBEAT_SEC": "5",
            "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "30",
            "PYTHONPATH": os.pathsep.join(map(str, (CODE, ASTRO))),
            **settings,
        }
        with AirflowInstance(self.folder / uuid.uuid4().hex[:6], CODE.with_name("dags"), env=env) as airflow:
            yield airflow

    def _finish(self, watch, submission, unwatched_until=None):
        from airflow_provider_rayxla.execution.task_instance import open_job
        from airflow_provider_rayxla.execution.watcher import Watcher

        job = open_job(watch, Quiet())
        job.submit(submission.request, submission.archives)
        while unwatched_until and not unwatched_until():
            time.sleep(self.poll_seconds)
        watcher = Watcher(watch, job, Quiet())
        while (outcome := watcher.poll()) is None:
            time.sleep(self.poll_seconds)
        return job.conclude(outcome)

    def operator(self, kind, code=CODE, **arguments):
        """An operator's whole work, from planning to the result."""
        from airflow_provider_rayxla.jobs.packaging.environment import Environment

        operator = kind(task_id="task", **arguments)
        task_try = SimpleNamespace(
            task=TASK,
            record=Record(0),
            context={"ti": SimpleNamespace(xcom_push=lambda key, value: None)},
            earlier_error=lambda: None,
        )
        plan = operator.plan(task_try, Environment.of(code, ".", operator.runtime_env or {}))
        watch = operator.watch(TASK, plan, None)
        return to_json(plan.ready) if plan.ready else self._finish(watch, operator.submission(plan, watch))

    @property
    def script_variables(self):
        return {"AWS_ENDPOINT_URL": self.s3.endpoint, "PJRT_DEVICE": "CPU"}

    def script(self, *command, unwatched_until=None):
        """A hand-written script from `code/`, as a Ray job that is submitted and watched the same way."""
        from airflow_provider_rayxla.jobs.packaging.environment import Environment

        watch = Watch(uuid.uuid4().hex, "ray_default", TASK, time.time())
        environment = Environment.of(CODE, ".", {"env_vars": self.script_variables})
        self._finish(watch, environment.command_job(shlex.join(["python", *map(str, command)]), watch), unwatched_until)

    def process(self, *command, **variables):
        """A script from `code/` in a process of its own. Returns the JSON on its last line."""
        environment = {**os.environ, **self.s3.env, **variables}
        command = [sys.executable, *map(str, command)]
        done = subprocess.run(command, cwd=CODE, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        return json.loads(done.stdout.splitlines()[-1])
