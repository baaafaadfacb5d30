"""What every job is told, whatever its kind."""

from __future__ import annotations

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json

# How a job says why it ended when it cannot use the store. The values are those of sysexits.h and timeout(1).
EXIT_CONFIGURATION = 78
EXIT_DEADLINE = 124


@dataclass(frozen=True)
class JobSpec:
    """One job. `params` is the JSON form of the spec that belongs to `kind`. Times are in seconds."""

    kind: str
    job_id: str
    params: Json
    task: Json = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    code_uri: str | None = None
    startup_timeout: float = 1800
    orphan_timeout: float = 3600
    stall_timeout: float | None = None
