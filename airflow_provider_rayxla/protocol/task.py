"""What Airflow's database keeps about a task's job. Workers and triggerers of different releases may both read it."""

import re
import secrets
from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json, digest


@dataclass(frozen=True)
class TaskRef:
    """One try of a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    try_number: int = 1
    logical_date: str | None = None
    # The version of the DAG bundle. For a Git bundle, it is the commit.
    bundle_version: str | None = None

    @property
    def instance_digest(self) -> str:
        return digest([self.dag_id, self.run_id, self.task_id, self.map_index])

    def new_name(self) -> str:
        """A name for a job or a run that is unique across tasks, tries and Airflow installations, and valid in Ray."""
        readable = [re.sub(r"[^A-Za-z0-9_]+", "-", name)[:24].strip("-") for name in (self.dag_id, self.task_id)]
        instance = self.instance_digest[:8]
        return "-".join(filter(None, [*readable, instance, f"try{self.try_number}", secrets.token_hex(4)]))


@dataclass(frozen=True)
class ClusterRef:
    """Identifies a DAG run's cluster on Kubernetes.

    The task that creates the cluster returns it. It holds no secret.
    """

    # The name of the RayJob that owns the cluster.
    name: str
    namespace: str
    kubernetes_conn_id: str
    # A random label on every object that this task instance created.
    owner: str
    # True if the connection existed. If a later look-up of it fails, the machine's own Kubernetes settings must not be
    # used instead.
    connection_found: bool = False
    # These three are set once the cluster's dashboard answers.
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
    """Everything that is needed to wait for a cluster to start, in a task or in a trigger."""

    ref: ClusterRef
    task: TaskRef
    deadline: float
    # Names the timeout that set `deadline`, for the error message.
    limit: str
    dashboard_url: str | None = None


@dataclass(frozen=True)
class ClusterEvent:
    """What a trigger that waited for a cluster hands back to its task."""

    ref: ClusterRef
    error: Json | None = None


@dataclass(frozen=True)
class Watch:
    """Everything that is needed to watch a job, in a task or in a trigger. It holds no secret."""

    job_id: str
    # Empty if `cluster` is set.
    ray_conn_id: str
    task: TaskRef
    # In epoch seconds, as is `deadline`.
    submitted_at: float
    store: str | None = None
    aws_conn_id: str | None = None
    deadline: float | None = None
    poll_interval: float | None = None
    startup_timeout: float | None = None
    orphan_timeout: float = 3600
    # False for a job that something else submitted. Such a job is never stopped.
    owned: bool = True
    # The resources that the job's entrypoint asks for.
    wants: dict[str, float] = field(default_factory=dict)
    # Whether the job was given Airflow's credentials. Release 0.1 did not record this, so for None, Ray's record of the
    # job is checked.
    forwarded: bool | None = None
    # True if the AWS connection existed. If a later look-up of it fails, the machine's own credentials must not be used
    # instead.
    aws_conn_found: bool = False
    gcp_conn_id: str | None = None
    cluster: ClusterRef | None = None
    # For a training, the connection through which its run is mirrored to MLflow.
    mlflow_conn_id: str | None = None
    run_uri: str | None = None


@dataclass(frozen=True)
class Outcome:
    """How a watched job ended."""

    succeeded: bool
    # None after a failure means that the job wrote its error to the store. The task reads it from there, so that it is
    # logged only once.
    error: Json | None = None


@dataclass(frozen=True)
class Event:
    """What a trigger hands back to its task."""

    watch: Watch
    outcome: Outcome


@dataclass
class Record:
    """What a task instance remembers across retries and Clears."""

    # Airflow's `max_tries` when a try last acted on this record. A Clear raises it, which is how a Clear is detected.
    max_tries: int
    # The latest job.
    watch: Watch | None = None
    # A hash of the arguments that this job was submitted with.
    fingerprint: str = ""
    # Whether a try has returned this job's result to Airflow.
    returned: bool = False
    # Whether a try began to stop this job when it ran past `execution_timeout`.
    stopping: bool = False
    # Whatever the planner of this kind of job wants to remember.
    memo: Json = field(default_factory=dict)
    # What each alias and each table resolved to, so that a retry uses the same versions. A Clear empties it.
    pins: dict[str, str | None] = field(default_factory=dict)
    # For each alias in `pins`, the version that it stood for, as "delay@production:3".
    versions: dict[str, str] = field(default_factory=dict)
    # The value of `max_tries` for which `pins` is valid.
    pinned_at: int | None = None
    # The task's inputs, for OpenLineage. They are stored because a deferred task reports them from a different process
    # than the one that planned the job.
    reads: list[str] = field(default_factory=list)
