"""What the training job's driver sends to every worker."""

from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.train import TrainSpec


@dataclass(frozen=True)
class Payload:
    root: str
    job: JobSpec
    spec: TrainSpec
    # The object arguments, as references into Ray's object store.
    objects: dict[str, Any]
    started_at: float = 0
