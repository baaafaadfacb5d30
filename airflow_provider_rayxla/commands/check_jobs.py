"""Submitting and watching the jobs of `rayxla check`, and removing them with all that they stored."""

import argparse
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.commands.check_report import Report
from airflow_provider_rayxla.execution.job import Job
from airflow_provider_rayxla.execution.task_instance import open_job
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.hooks.secret_names import airflow_secrets, may_be_secret_name
from airflow_provider_rayxla.hooks.store import FORWARDED_VARIABLES, StoreConnection
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.arguments import Arguments, as_dict, as_text
from airflow_provider_rayxla.protocol.check import CheckSpec
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.task import TaskRef, Watch

_TASK = TaskRef("rayxla", "", "check")
_ORPHAN_SECONDS = 300
_STALL_SECONDS = 1800
_STOP_SECONDS = 60


class _Console:
    """Prints the watcher's log. It discards the state that the watcher keeps for a task's next try."""

    def __init__(self, report: Report, *, verbose: bool) -> None:
        self.report, self.verbose = report, verbose

    def info(self, message: str, /, *args: Any) -> None:
        text = message % args
        if text.startswith("[rayxla] ") or (self.verbose and not text.startswith("::")):
            print(self.report.without_secrets(text.removeprefix("[rayxla] ")), flush=True)

    warning = info

    def get(self, key: str) -> None:
        return None

    def set(self, key: str, value: Any) -> None:
        return None


class CheckJobs:
    def __init__(self, options: argparse.Namespace, report: Report) -> None:
        self.options, self.report, self.console = options, report, _Console(report, verbose=options.verbose)
        self.environment = Environment.of(
            Path.cwd(), None, as_dict("--runtime-env", options.runtime_env), airflow_secrets()
        )
        self._note_secrets(self.environment.runtime_env.get("env_vars", {}))
        self.connection = StoreConnection(Arguments(options).optional("aws_conn_id", as_text), options.gcp_conn_id)
        self.store = self.connection.open(options.store)
        self.access = self.connection.for_job(self.store, options.forward_credentials)
        self._note_secrets(self.access.variables)
        self._name = _TASK.new_name()
        self.scratch = self.store.uri("jobs", self._name, "scratch")
        self._running: Job | None = None
        self._folders: list[str] = []
        report.settings["Store"] = {"s3:": "S3", "gs:": "GCS"}.get(self.store.root[:3], "a directory")
        report.settings["Credentials"] = "forwarded" if options.forward_credentials else "the nodes' own"

    def _note_secrets(self, variables: dict[str, str]) -> None:
        secret = (name for name in variables if may_be_secret_name(name) or name in FORWARDED_VARIABLES)
        self.report.secrets += [variables[name] for name in secret]

    def run(self, spec: CheckSpec, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Returns, or raises the job's error, once the job has ended. `meanwhile` is called after each poll."""
        watch = Watch(
            job_id=f"{self._name}-resume" if spec.resumes else self._name,
            ray_conn_id=self.options.conn_id,
            task=_TASK,
            submitted_at=time.time(),
            store=self.store.root,
            aws_conn_id=self.connection.aws_conn_id,
            gcp_conn_id=self.connection.gcp_conn_id,
            startup_timeout=self.options.startup_timeout,
            orphan_timeout=_ORPHAN_SECONDS,
            forwarded=self.options.forward_credentials,
            poll_interval=1,
        )
        job = open_job(watch, self.console)
        dashboard = job.client.dashboard
        self.report.secrets += [dashboard.token or "", *(value for _, value in dashboard.headers)]
        version = self.report.settings["Ray"] = job.client.ray_version()
        self.console.info("[rayxla] Job %s on Ray %s at %s. Store: %s", job.job_id, version, dashboard.url, watch.store)
        self._folders.append(self.store.uri("jobs", job.job_id))
        submission = self.environment.store_job(self.store, spec, watch, self.access, [], _STALL_SECONDS)
        watcher, self._running = Watcher(watch, job, self.console), job
        job.submit(submission.request, submission.archives)
        while (outcome := watcher.poll()) is None:
            meanwhile()
            time.sleep(watcher.delay())
        job.conclude(outcome)

    def release_workers(self) -> None:
        """Stop the latest job if it still runs. Raises unless its workers are gone."""
        if self._running:
            self._running.stop("the check has ended", _STOP_SECONDS)
            self._running = None

    def clean_up(self) -> None:
        """A job that may still run keeps its files, since one of them tells it to stop."""
        advice = f"Remove jobs/{self._name}* from the store once no job runs."
        try:
            self.release_workers()
        except RayXLAError as error:
            self.report.still_running = f"{error.message} {advice}"
            return
        try:
            self._remove_files()
            files = "The check's files are out of the store."
        except (RayXLAError, OSError) as error:
            # This does not fail the check, because only pruning needs Airflow's connection to be allowed to delete.
            files = f"WARNING: {advice} {error}"
        self.report.findings.passed["clean up"] = f"No worker is left. {files}"

    def _remove_files(self) -> None:
        storage = self.store.storage
        for folder in self._folders:
            storage.delete([entry.uri for entry in storage.list(f"{folder}/")])
            if Path(folder).is_absolute():
                shutil.rmtree(folder, ignore_errors=True)
