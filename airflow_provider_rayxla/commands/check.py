"""`rayxla check`: prove a cluster, its devices and its access to the store, with real jobs."""

import argparse
import signal
import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_rayxla.commands.check_jobs import CheckJobs
from airflow_provider_rayxla.commands.check_report import Report
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.planning.arguments import as_dict, as_int, unset
from airflow_provider_rayxla.protocol.check import ON_PURPOSE, CheckSpec, Findings
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import (
    JobFailedError,
    JobStoppedError,
    RayXLAError,
    StallError,
    StoreError,
    UserCodeError,
)
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.usercode.building import as_typed

# A job that fails may first wait two minutes for its uploads.
_ENDING_SECONDS = 180


def _shape(options: argparse.Namespace) -> Shape:
    return Shape(
        device=options.device,
        num_workers=as_int("--num-workers", options.num_workers),
        devices_per_worker=None
        if unset(count := options.devices_per_worker)
        else as_int("--devices-per-worker", count),
        strategy=options.strategy,
        scaling_kwargs=as_dict("--scaling-kwargs", options.scaling_kwargs),
    )


def fail_on_one_rank(jobs: CheckJobs, spec: CheckSpec) -> str:
    """Run the first job, which must end soon after its last rank raises, and with that very error."""
    rank, last_seen_not_raised = spec.failing_rank, time.monotonic()

    def check_deadline() -> None:
        nonlocal last_seen_not_raised
        with suppress(StoreError):
            if jobs.store.storage.stat(spec.raised_uri) is None:
                last_seen_not_raised = time.monotonic()
            elif time.monotonic() - last_seen_not_raised > _ENDING_SECONDS:
                raise StallError(f"Rank {rank} raised an error, and {_ENDING_SECONDS} s later its job had not ended.")

    try:
        jobs.run(spec, check_deadline)
    except UserCodeError as error:
        if ON_PURPOSE not in error.message or error.rank != rank:
            raise
    else:
        raise JobFailedError(f"Rank {rank} was to raise an error, but its job succeeded.")
    jobs.release_workers()
    seconds = time.monotonic() - last_seen_not_raised
    return f"An error on rank {rank} alone ended the job as its cause, and freed the workers in {seconds:.0f} s."


def _check(options: argparse.Namespace, report: Report) -> None:
    report.shape = _shape(options)
    report.shape = get_device(report.shape.device).complete(report.shape)
    jobs = CheckJobs(options, report)
    spec, passed = CheckSpec(report.shape, jobs.scratch, options.checkpoint_format), {}
    try:
        passed["fail"] = fail_on_one_rank(jobs, spec)
        jobs.run(replace(spec, resumes=True))
    finally:
        with suppress(RayXLAError):
            report.findings = from_json(Findings, jobs.store.read(spec.findings_uri, "findings") or {})
        report.findings.passed |= passed
        jobs.clean_up()


def main(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report, failure = Report({"Checkpoints": options.checkpoint_format}), 1
    try:
        _check(options, report)
    except KeyboardInterrupt:
        report.error, failure = JobStoppedError("The check was interrupted."), 130
    except Exception as error:
        report.error = as_typed(error)
    print(report)
    return 0 if report.passed else failure
