"""The progress that a job reports, which the UI shows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from airflow_provider_rayxla.protocol.checkpoint import Saved
from airflow_provider_rayxla.protocol.codec import Json

P = ParamSpec("P")

WAITING = "waiting for resources"


def slowdown(age: float) -> float:
    """The factor by which a job of this age reports less often: 1 in its first six minutes, up to 10 after an hour."""
    return min(10, max(1, age / 360))


@dataclass(frozen=True)
class Restart:
    """One loss and restart of the workers, with the time (in epoch seconds) and the step at which it happened."""

    at: float
    step: int | None
    cause: str


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A job's latest report. A field is None if it does not apply or is not known yet. Times are epoch seconds."""

    job_id: str | None = None
    kind: str | None = None
    phase: str = "starting"
    detail: str | None = None
    # The phase that the job was in when it failed.
    failed_in: str | None = None
    started_at: float | None = None
    # When the job last wrote this report.
    updated_at: float | None = None
    # When the job last made progress, which is what `stall_timeout` is measured from.
    advanced_at: float | None = None
    ended_at: float | None = None
    done: int | None = None
    total: int | None = None
    unit: str | None = None
    versions: dict[str, str | None] | None = None
    # Preprocessing. `uses` lists the objects that the job needs, and pruning keeps them while the job runs.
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
    # Training. `checkpoint_uri` is the best checkpoint so far, and `seconds` divides the whole run's time by activity.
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
    # How many metrics have no curve, because there are too many.
    curves_omitted: int | None = None
    # The steps to mark on the curves, under "checkpoints" and "resumes".
    marks: dict[str, list[int]] | None = None
    checkpoint_uri: str | None = None
    checkpoints: list[Saved] | None = None

    @property
    def headline(self) -> object:
        """The fields whose changes are published at once, even when an old job's other updates are slowed down."""
        return self.phase, self.checkpoint_uri, self.artifacts_uri, self.uses


def takes_fields_of(kind: Callable[P, object]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """A decorator that makes mypy check a method's `**fields` against the signature of `kind`."""
    return lambda method: method
