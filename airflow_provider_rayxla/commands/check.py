"""`rayxla check`: prove a cluster, its devices and its access to the store, with a real job."""

from __future__ import annotations

import argparse
import signal
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.execution.decision import new_name
from airflow_provider_rayxla.execution.task_instance import open_job
from airflow_provider_rayxla.execution.watcher import Watch, Watcher
from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.arguments import as_dict, as_int, optional_int, optional_text
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.shape import Shape

_TASK = {"dag_id": "rayxla", "run_id": "", "task_id": "check", "map_index": -1, "try_number": 1}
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


def _run(options: argparse.Namespace) -> Json:
    shape = get_device(options.device).complete(
        Shape(
            device=options.device,
            num_workers=as_int("--num-workers", options.num_workers),
            devices_per_worker=optional_int("--devices-per-worker", options.devices_per_worker),
            strategy=options.strategy,
            scaling_kwargs=as_dict("--scaling-kwargs", options.scaling_kwargs),
        )
    )
    connection = StoreConnection(optional_text("--aws-conn-id", options.aws_conn_id))
    watch = Watch(
        job_id=new_name(_TASK),
        ray_conn_id=options.conn_id,
        task=_TASK,
        submitted_at=time.time(),
        store=connection.open(options.store).root,
        aws_conn_id=connection.aws_conn_id,
        startup_timeout=options.startup_timeout,
        orphan_timeout=_ORPHAN_SECONDS,
    )
    console = _Console(verbose=options.verbose)
    job = open_job(watch, console)
    assert job.files is not None
    print(f"Ray {job.client.ray_version()} at {job.client.dashboard.url}. Store: {watch.store}", flush=True)
    limits = {
        "startup_timeout": options.startup_timeout,
        "orphan_timeout": _ORPHAN_SECONDS,
        "stall_timeout": _STALL_SECONDS,
    }
    spec = JobSpec("check", job.job_id, {"shape": asdict(shape)}, **limits)
    environment = Environment.of(Path.cwd(), None, as_dict("--runtime-env", options.runtime_env))
    submission = environment.store_job(spec, job.files, watch, connection.job_environment(options.forward_credentials))
    watcher = Watcher(watch, job, console)
    try:
        job.submit(submission.request, submission.archives)
        while (outcome := watcher.poll()) is None:
            time.sleep(watcher.delay())
    except KeyboardInterrupt:
        job.stop("the check was interrupted", 60)
        raise
    return {**job.conclude(outcome), **asdict(shape)}


def main(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = _run(options)
    except RayXLAError as error:
        print(f"FAIL: {type(error).__name__}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    print(
        "Trained {steps} steps with {strategy} on {num_workers} {device} worker(s) of {devices_per_worker} device(s).\n"
        "Gradients met {gradient_path}. Largest difference from a single process: {difference:.1e}.\nPASS".format(
            **result
        )
    )
    return 0
