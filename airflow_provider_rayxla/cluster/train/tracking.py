"""Connecting the user's loggers of MLflow and W&B to the run, through all of its attempts."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.tracking import LOCAL_RUN, LOG_SUFFIX
from airflow_provider_rayxla.upstream.lightning import loggers


@contextmanager
def mlflow_connected(attempt: Attempt, artifacts: Artifacts) -> Iterator[None]:
    """If Airflow mirrors the run, an `MLFlowLogger` writes to the store, and Airflow passes that on."""
    run, history = attempt.run, attempt.history
    if not attempt.spec.is_tracked and LOCAL_RUN not in os.environ:
        with loggers.mlflow_continued(run.name):
            yield
        return

    with tempfile.TemporaryDirectory(prefix="rayxla-mlflow-") as folder:
        if history:
            artifacts.copy_too(Path(folder), f"{run.mlflow_uri}/")
        log = Path(folder, f"{attempt.number:04d}{LOG_SUFFIX}")
        # If MLflow was down when the job was submitted, the run has no id yet.
        with loggers.mlflow_recorded(log, run.mlflow_run_id() or digest(run.name)):
            yield
