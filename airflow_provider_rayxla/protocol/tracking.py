"""What the store keeps of a training's run in MLflow, in `runs/<name>/mlflow/`."""

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.task import TaskRef

RUNNING, FINISHED, FAILED, KILLED = "RUNNING", "FINISHED", "FAILED", "KILLED"

# `rayxla run` sets this variable. MLflow's client then reaches no server.
LOCAL_RUN = "RAYXLA_LOCAL_RUN"

# What the user's own `MLFlowLogger` was given: a folder of files, and one log of `Call`s for each attempt.
FILES, LOG_SUFFIX = "files", ".jsonl"


@dataclass(frozen=True)
class TrackedRun:
    """What MLflow should show of a training. Times are in epoch seconds."""

    task: TaskRef
    job_id: str
    arguments: Json
    dataset_uri: str | None
    started_at: float
    task_url: str | None = None
    status: str = RUNNING
    ended_at: float | None = None


@dataclass(frozen=True)
class Point:
    """One value of a metric, with the names and units of MLflow's API. A value that is not finite is text."""

    key: str
    value: float | str
    step: int
    timestamp: int


@dataclass(frozen=True)
class Call:
    """One call of the user's logger."""

    metrics: list[Point] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


def as_value(number: float | None) -> float | str:
    """JSON has no number that is not finite, so Protocol Buffers spell those out."""
    special = {"None": "NaN", "nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return special.get(str(number)) or float(number or 0)
