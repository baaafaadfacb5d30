"""What Airflow's database keeps about a task's job. Workers and triggerers of different releases share it."""

import re
import secrets
from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json, digest


@dataclass(frozen=True)
class TaskRef:
    """One try of a task instance. `bundle_version` is that of its DAG bundle: for a Git bundle, the commit."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    try_number: int = 1
    logical_date: str | None = None
    bundle_version: str | None = None

    @property
    def instance_digest(self) -> str:
        return digest([self.dag_id, self.run_id, self.task_id, self.map_index])

    def new_name(self) -> str:
        """A name for a job or a run that no other task instance, try or Airflow makes. Short and plain, for Ray."""
        readable = [re.sub(r"[^A-Za-z0-9_]+", "-", name)[:24].strip("-") for name in (self.dag_id, self.task_id)]
        instance = self.instance_digest[:8]
        return "-".join(filter(None, [*readable, instance, f"try{self.try_number}", secrets.token_hex(4)]))


@dataclass(frozen=True)
class ClusterRef:
    """A run's cluster on Kubernetes, and the result of the task that creates it. It holds no secret.

    `name` is the RayJob's. `owner` labels all that the task instance made. The last three are set once it answers.
    `connection_found`: the connection existed, so the machine's own settings must not stand in if a look-up fails.
    """

    name: str
    namespace: str
    kubernetes_conn_id: str
    owner: str
    connection_found: bool = False
    cluster_name: str | None = None
    dashboard_url: str | None = None
    expires_at: float | None = None

    @property
    def place(self) -> list[str]:
        """What stays the same when the cluster is replaced."""
        return [self.kubernetes_conn_id, self.namespace, self.name]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class ClusterStart:
    """All that is needed to wait for a cluster from any process. `limit` says in words what set the `deadline`."""

    ref: ClusterRef
    task: TaskRef
    deadline: float
    limit: str
    dashboard_url: str | None = None


@dataclass(frozen=True)
class ClusterEvent:
    """What a trigger that waited for a cluster hands back to its task."""

    ref: ClusterRef
    error: Json | None = None


@dataclass(frozen=True)
class Watch:
    """All that is needed to watch a job from any process. It holds no secret.

    `submitted_at` and `deadline` are epoch seconds. A job that is not `owned` is never stopped.
    `forwarded`: the job was given Airflow's keys. A watch of 0.1 does not say, so Ray is asked.
    `aws_conn_found`: the connection existed, so ambient credentials must not stand in if a look-up fails.
    With a `cluster`, `ray_conn_id` is empty.
    """

    job_id: str
    ray_conn_id: str
    task: TaskRef
    submitted_at: float
    store: str | None = None
    aws_conn_id: str | None = None
    deadline: float | None = None
    poll_interval: float | None = None
    startup_timeout: float | None = None
    orphan_timeout: float = 3600
    owned: bool = True
    wants: dict[str, float] = field(default_factory=dict)
    forwarded: bool | None = None
    aws_conn_found: bool = False
    gcp_conn_id: str | None = None
    cluster: ClusterRef | None = None


@dataclass(frozen=True)
class Outcome:
    """How a watch ended. A failure with no `error` has the job's own in the store, so that it is logged once."""

    succeeded: bool
    error: Json | None = None


@dataclass(frozen=True)
class Event:
    """What a trigger hands back to its task."""

    watch: Watch
    outcome: Outcome


@dataclass
class Record:
    """What a task instance remembers across tries and clears.

    `memo` belongs to the kind of job. `pins` holds resolved aliases, and is forgotten on a Clear. `reads` is
    for OpenLineage, which a deferred task tells from another process than the one that planned.
    """

    max_tries: int
    watch: Watch | None = None
    fingerprint: str = ""
    returned: bool = False
    stopping: bool = False
    memo: Json = field(default_factory=dict)
    pins: dict[str, str | None] = field(default_factory=dict)
    pinned_at: int | None = None
    reads: list[str] = field(default_factory=list)
