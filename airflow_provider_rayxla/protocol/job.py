"""The messages that all kinds of job share."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.task import TaskRef

# A job that cannot write to the store reports why it ended through its exit code. The values are those of sysexits.h
# and timeout(1).
EXIT_CONFIGURATION = 78
EXIT_DEADLINE = 124


class Spec(Protocol):
    """The dataclass that describes one kind of job. `cluster/<kind>/job.py` runs it."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class JobSpec:
    """Everything that a job needs to start. Timeouts are in seconds."""

    kind: str
    job_id: str
    # The JSON form of the `Spec` for this kind of job.
    params: Json
    task: TaskRef
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    code_uri: str | None = None
    startup_timeout: float = 1800
    orphan_timeout: float = 3600
    stall_timeout: float | None = None


@dataclass(frozen=True)
class Lease:
    """Tells a job that its task is still watching it."""

    # The job only checks that this value changes, so Airflow's clock and the cluster's need not agree.
    renewed_at: float
    # When the task's `execution_timeout` ends, in epoch seconds.
    deadline: float | None


@dataclass(frozen=True)
class JobResult:
    """What a job writes when it succeeds."""

    # The JSON form of the result for this kind of job. For `@task.ray` it is what the function returned, which may be
    # None.
    value: Any
