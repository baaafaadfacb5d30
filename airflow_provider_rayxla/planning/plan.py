"""What planning is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.arguments import Arguments
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.job import Spec
from airflow_provider_rayxla.protocol.task import Record, TaskRef
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.root import Store


@dataclass
class Seen:
    """What planning came across. It is recorded for the UI and for lineage, and affects no decision.

    `reads` lists the URIs, paths and aliases that the task reads. `contents` describes, by argument name, what an
    argument stood for where its value alone does not show it, such as the checkpoint behind an alias.
    """

    reads: list[str] = field(default_factory=list)
    dataset: Dataset | None = None
    code: dict[str, str] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Inputs:
    """Everything that planning needs for one try. Planning adds to `record.pins` and to `seen`.

    `earlier_error` is the error that ended the task's previous job. `interval_end` is the end of the DAG run's data
    interval, and is set only if the logical date is that interval's start.
    """

    given: Arguments
    environment: Environment
    store: Store
    task: TaskRef
    record: Record
    log: Log
    earlier_error: RayXLAError | None = None
    seen: Seen = field(default_factory=Seen)
    interval_end: str | None = None

    def reference(self, name: str) -> str | None:
        """The argument `name` as a checked `module:attribute`, or None if it is not set."""
        reference = self.given.optional(name, arguments.as_reference)
        return reference and self.environment.locate(reference, name, callable(self.given[name]))


@dataclass(frozen=True)
class Plan:
    """What a try wants done. `identity` decides whether an earlier job is the same job."""

    identity: Json
    environment: Environment
    # Exactly one of these three is set: the spec of a job that reports through the store, a shell command, or a result
    # that needs no job.
    spec: Spec | None = None
    command: str | None = None
    ready: object | None = None
    # False if an earlier job's result is known to be out of date.
    result_usable: bool = True
    wait: bool = True
    wants: dict[str, float] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    stall_timeout: float | None = None
    # These apply only if a job is submitted: files to upload by URI, lines to log, and what the task's record should
    # remember for later tries.
    uploads: dict[str, bytes | Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    memo: Json = field(default_factory=dict)
