"""What every job is told and answers, whatever its kind."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.task import TaskRef

# How a job says why it ended when it cannot use the store. The values are those of sysexits.h and timeout(1).
EXIT_CONFIGURATION = 78
EXIT_DEADLINE = 124


class Spec(Protocol):
    """The dataclass that describes one kind of job. `cluster/<kind>/job.py` runs it."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class JobSpec:
    """One job. `params` is the JSON form of its `Spec`. Times are in seconds."""

    kind: str
    job_id: str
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
    """A task still watches. The job looks for a change in `renewed_at`, so the two clocks need not agree."""

    renewed_at: float
    deadline: float | None


@dataclass(frozen=True)
class JobResult:
    """`value` is the JSON form of the kind's result. For `@task.ray` it is what the function returned, even null."""

    value: Any
