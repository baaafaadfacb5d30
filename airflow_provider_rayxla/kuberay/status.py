"""Reading a cluster's state from KubeRay's objects. Pure functions over their JSON."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from airflow_provider_rayxla.jobs.address import DASHBOARD_PORT
from airflow_provider_rayxla.kuberay.manifest import LIFETIME_JOB_ID, dig
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ClusterGoneError, ConfigurationError, JobLostError, RayXLAError
from airflow_provider_rayxla.protocol.task import ClusterRef

_ENDED = ("Complete", "Failed", "ValidationFailed")
_AGAIN = "Clear this task with Downstream chosen, which also clears the task that creates the cluster."


def cluster_name(job: Json) -> str | None:
    return dig(job, "status", "rayClusterName") or None


def is_being_deleted(job: Json) -> bool:
    return bool(dig(job, "metadata", "deletionTimestamp"))


def has_ended(job: Json) -> bool:
    return dig(job, "status", "jobDeploymentStatus") in _ENDED


def expires_at(job: Json) -> float:
    started = dig(job, "status", "startTime") or job["metadata"]["creationTimestamp"]
    return datetime.fromisoformat(started).timestamp() + float(job["spec"]["activeDeadlineSeconds"])


def wants_token(cluster_spec: Json) -> bool:
    return bool(dig(cluster_spec, "authOptions", "mode") == "token")


def secret_name(job: Json) -> str | None:
    """The name of the Secret that holds the cluster's token, if it has one."""
    spec = job["spec"]["rayClusterSpec"]
    return (dig(spec, "authOptions", "secretName") or cluster_name(job)) if wants_token(spec) else None


def dashboard_address(job: Json, pods: list[Json]) -> str | None:
    """The dashboard's address inside Kubernetes, once the head is up.

    KubeRay's own status has it only when every worker that it started is up too.
    """
    if reported := dig(job, "status", "dashboardURL"):
        return f"http://{reported}"
    heads = [pod for pod in pods if dig(pod, "metadata", "labels", "ray.io/node-type") == "head"]
    if any(_condition(head, "Ready", "True") for head in heads):
        return f"http://{cluster_name(job)}-head-svc.{job['metadata']['namespace']}.svc:{DASHBOARD_PORT}"
    return None


def why_ended(job: Json | None, ref: ClusterRef, now: float) -> RayXLAError | None:
    """The error that says why the cluster has ended, or None while it should still exist."""
    if job and has_ended(job):
        reason, message = dig(job, "status", "reason"), dig(job, "status", "message") or "no message"
        if reason == "ValidationFailed":
            return ConfigurationError(f"KubeRay rejected the manifest of cluster {ref}: {message}")
        if reason == "DeadlineExceeded":
            lifetime = timedelta(seconds=job["spec"]["activeDeadlineSeconds"])
            return ClusterGoneError(f"Cluster {ref} reached its max_lifetime of {lifetime}, and was removed. {_AGAIN}")
        cause = f"{reason}: {message}" if reason else f"its job {LIFETIME_JOB_ID} was stopped"
        return ClusterGoneError(f"KubeRay ended cluster {ref} ({cause}). {_AGAIN}")
    if job and not is_being_deleted(job):
        replaced = ref.cluster_name not in (None, cluster_name(job))
        return JobLostError(f"Cluster {ref} was replaced by a new one.") if replaced else None
    if ref.expires_at and now >= ref.expires_at:
        # KubeRay can be configured to delete a RayJob that has ended, and the recorded reason is then lost too.
        when = f"{datetime.fromtimestamp(ref.expires_at, UTC):%Y-%m-%d %H:%M} UTC"
        return ClusterGoneError(f"Cluster {ref} is gone: its max_lifetime ended at {when}. {_AGAIN}")
    return ClusterGoneError(
        f"Cluster {ref} was deleted. Its teardown must be downstream of every task that uses it. {_AGAIN}"
    )


def why_not_started(job: Json, clusters: list[Json]) -> str | None:
    """Why KubeRay has made no RayCluster yet."""
    name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
    state = dig(job, "status", "jobDeploymentStatus")
    if not state:
        return f"KubeRay has not picked it up. Is its operator running, and watching the namespace {namespace}?"
    if state in ("Suspending", "Suspended"):
        return "It is suspended, for example by a queue that has not admitted it."
    if not clusters:
        return f"KubeRay has not made the RayCluster. See `kubectl describe rayjob {name} -n {namespace}`."
    return None


def obstacles(clusters: list[Json], pods: list[Json]) -> list[str]:
    """What keeps pods from running. Pods with the same cause share one sentence."""
    failures = (_condition(cluster, "ReplicaFailure", "True") for cluster in clusters)
    causes: dict[str, list[str]] = {}
    for pod in pods:
        for cause in _pod_obstacles(pod):
            causes.setdefault(cause, []).append(pod["metadata"]["name"])
    # Remove the pod's name, which differs in each of KubeRay's attempts.
    messages = (re.sub(r'pods? "[^"]*"', "it", failure.get("message", "")) for failure in failures if failure)
    found = [f"KubeRay cannot create a pod: {message}" for message in messages]
    for cause, (first, *others) in causes.items():
        found.append(f"Pod {first}{f' (and {len(others)} more)' if others else ''} {cause}")
    return [" ".join(text.split()).rstrip(".") + "." for text in found]


def _pod_obstacles(pod: Json) -> Iterator[str]:
    if unplaced := _condition(pod, "PodScheduled", "False"):
        yield f"cannot be scheduled: {unplaced.get('message') or unplaced.get('reason')}"
    if dig(pod, "status", "phase") == "Failed":
        yield f"has failed: {dig(pod, 'status', 'message') or 'see its log'}"
    for key in ("initContainerStatuses", "containerStatuses"):
        for container in dig(pod, "status", key) or []:
            state = dig(container, "state", "waiting") or dig(container, "state", "terminated")
            if state and state.get("reason") not in ("PodInitializing", "Completed"):
                detail = ": ".join(filter(None, [state.get("reason"), state.get("message")]))
                yield f"does not run its container {container['name']}: {detail}"


def _condition(document: Json, kind: str, status: str) -> Json | None:
    conditions = dig(document, "status", "conditions") or []
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)
