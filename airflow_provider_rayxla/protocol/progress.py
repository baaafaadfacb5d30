"""A job's report on itself, which the UI shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from airflow_provider_rayxla.protocol.checkpoint import Saved
from airflow_provider_rayxla.protocol.codec import Json

P = ParamSpec("P")

WAITING = "waiting for resources"


def slowdown(age: float) -> float:
    """How many times less often a job of this age reports: from 1 in its first six minutes to 10 after an hour."""
    return min(10, max(1, age / 360))


@dataclass(frozen=True)
class Restart:
    """The workers were lost `at` a time and a `step`, and started again."""

    at: float
    step: int | None
    cause: str


@dataclass(frozen=True, kw_only=True)
class Progress:
    """None where a field does not apply, or is not known yet. Times are epoch seconds."""

    job_id: str | None = None
    kind: str | None = None
    phase: str = "starting"
    detail: str | None = None
    failed_in: str | None = None
    started_at: float | None = None
    updated_at: float | None = None
    advanced_at: float | None = None
    ended_at: float | None = None
    done: int | None = None
    total: int | None = None
    unit: str | None = None
    versions: dict[str, str | None] | None = None
    # Preprocessing. Pruning spares the objects that a running job `uses`.
    reused: int | None = None
    cache_reason: str | None = None
    uses: list[str | None] | None = None
    # Jobs that run a model. `checkpoint` is the one that evaluation or prediction was given.
    device: str | None = None
    num_workers: int | None = None
    devices_per_worker: int | None = None
    dataset_uri: str | None = None
    checkpoint: str | None = None
    restarts: list[Restart] | None = None
    # Training. `checkpoint_uri` is the best so far, and `seconds` says where the whole run's time went.
    run_uri: str | None = None
    artifacts_uri: str | None = None
    strategy: str | None = None
    monitor: str | None = None
    step: int | None = None
    total_steps: int | None = None
    failed_step: int | None = None
    epoch: int | None = None
    total_epochs: int | None = None
    rows_per_second: int | None = None
    seconds_left: int | None = None
    seconds: dict[str, float] | None = None
    xla: Json | None = None
    curves: Json | None = None
    curves_omitted: int | None = None
    marks: dict[str, list[int]] | None = None
    checkpoint_uri: str | None = None
    checkpoints: list[Saved] | None = None

    @property
    def headline(self) -> object:
        """What is passed on at once, however long the job has run."""
        return self.phase, self.checkpoint_uri, self.artifacts_uri, self.uses


def takes_fields_of(kind: Callable[P, object]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Has mypy check a method's `**fields` as it checks a call of `kind`."""
    return lambda method: method
