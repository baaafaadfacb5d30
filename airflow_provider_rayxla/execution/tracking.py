"""Keeping a training's run in MLflow up to date, from its task or its trigger. MLflow never stops a training."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.job import Job
from airflow_provider_rayxla.execution.xcom import MLFLOW_URL_KEY
from airflow_provider_rayxla.hooks.mlflow import mlflow_server
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.protocol.task import Watch
from airflow_provider_rayxla.protocol.tracking import RUNNING
from airflow_provider_rayxla.tracking.client import Client
from airflow_provider_rayxla.tracking.runs import MlflowRun


@contextmanager
def only_warning(log: Log) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("[rayxla] MLflow is behind the store until a later update: %s", xcom.masked_text(str(error)))


@dataclass(frozen=True)
class Tracker:
    """`note` sets an XCom of the task."""

    conn_id: str
    run: Run
    log: Log
    note: Callable[[str, Any], None]

    @classmethod
    def of(cls, watch: Watch, job: Job, note: Callable[[str, Any], None]) -> "Tracker | None":
        if watch.mlflow_conn_id and watch.run_uri and job.files:
            return cls(watch.mlflow_conn_id, Run(job.files.store, watch.run_uri), job.log, note)
        return None

    def update(self) -> None:
        storage = self.run.store.storage
        with only_warning(self.log), closing(Client(mlflow_server(self.conn_id), storage)) as client:
            if tracked := self.run.tracked():
                mirrored = MlflowRun(client, self.run, tracked)
                if mirrored.id != self.run.mlflow_run_id():
                    self.run.write_mlflow_run_id(mirrored.id)
                mirrored.catch_up()
                self.note(MLFLOW_URL_KEY, mirrored.url)

    def end(self, job_id: str, status: str) -> None:
        """End the run, unless it has ended in another way or a later job has taken it over."""
        with only_warning(self.log):
            if (tracked := self.run.tracked()) and tracked.job_id == job_id and tracked.status in (RUNNING, status):
                self.run.write_tracked(replace(tracked, status=status, ended_at=time.time()))
                self.update()
