"""`rayxla check`: prove a cluster, its devices and its access to the store, with a real job."""

import argparse
import signal
import time
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.execution.task_instance import open_job
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.hooks.secret_names import is_secret_name
from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.arguments import Arguments, as_dict, as_int, as_text, unset
from airflow_provider_rayxla.protocol.check import CheckResult, CheckSpec
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef, Watch

_TASK = TaskRef("rayxla", "", "check")
_ORPHAN_SECONDS = 300
_STALL_SECONDS = 1800


class _Console:
    """The watcher's log, and its notes, which only Airflow has a use for."""

    def __init__(self, *, verbose: bool) -> None:
        self.verbose = verbose

    def info(self, message: str, /, *args: Any) -> None:
        text = message % args
        if text.startswith("[rayxla] ") or (self.verbose and not text.startswith("::")):
            print(text.removeprefix("[rayxla] "), flush=True)

    warning = info

    def get(self, key: str) -> None:
        return None

    def set(self, key: str, value: Any) -> None:
        return None


def _shape(options: argparse.Namespace) -> Shape:
    shape = Shape(
        device=options.device,
        num_workers=as_int("--num-workers", options.num_workers),
        devices_per_worker=None
        if unset(count := options.devices_per_worker)
        else as_int("--devices-per-worker", count),
        strategy=options.strategy,
        scaling_kwargs=as_dict("--scaling-kwargs", options.scaling_kwargs),
    )
    return get_device(shape.device).complete(shape)


def _run(options: argparse.Namespace, shape: Shape) -> CheckResult:
    connection = StoreConnection(Arguments(options).optional("aws_conn_id", as_text))
    watch = Watch(
        job_id=_TASK.new_name(),
        ray_conn_id=options.conn_id,
        task=_TASK,
        submitted_at=time.time(),
        store=connection.open(options.store).root,
        aws_conn_id=connection.aws_conn_id,
        startup_timeout=options.startup_timeout,
        orphan_timeout=_ORPHAN_SECONDS,
        forwarded=options.forward_credentials,
    )
    console = _Console(verbose=options.verbose)
    job = open_job(watch, console)
    assert job.files is not None
    print(f"Ray {job.client.ray_version()} at {job.client.dashboard.url}. Store: {watch.store}", flush=True)
    environment = Environment.of(Path.cwd(), None, as_dict("--runtime-env", options.runtime_env), is_secret_name)
    variables = connection.job_environment(options.forward_credentials)
    submission = environment.store_job(job.files.store, CheckSpec(shape), watch, variables, [], _STALL_SECONDS)
    watcher = Watcher(watch, job, console)
    try:
        job.submit(submission.request, submission.archives)
        while (outcome := watcher.poll()) is None:
            time.sleep(watcher.delay())
    except KeyboardInterrupt:
        job.stop("the check was interrupted", 60)
        raise
    return from_json(CheckResult, job.conclude(outcome))


def main(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        shape = _shape(options)
        result = _run(options, shape)
    except RayXLAError as error:
        print(f"FAIL: {type(error).__name__}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    workers = f"{shape.num_workers} {shape.device} worker(s) of {shape.devices_per_worker} device(s)"
    print(f"Trained {result.steps} steps with {shape.strategy} on {workers}.")
    print(f"Gradients met {result.gradient_path}. Largest difference from a single process: {result.difference:.1e}.")
    print("PASS")
    return 0
