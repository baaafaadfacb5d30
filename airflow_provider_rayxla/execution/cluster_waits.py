"""Waiting for a DAG run's cluster to start or to be removed. Blocking tasks and triggers share `Startup.poll`."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from airflow_provider_rayxla.execution.task_instance import TaskNotes, why_abandoned
from airflow_provider_rayxla.hooks.kubernetes import ClusterClient, open_cluster
from airflow_provider_rayxla.jobs.address import dashboard_url
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.kuberay import status
from airflow_provider_rayxla.kuberay.cluster import Cluster
from airflow_provider_rayxla.kuberay.manifest import LIFETIME_JOB_ID
from airflow_provider_rayxla.protocol.errors import (
    ClusterUnreachableError,
    ConfigurationError,
    RayXLAError,
    StartupTimeoutError,
)
from airflow_provider_rayxla.protocol.task import ClusterRef, ClusterStart

# One step of a wait. It returns the reason to keep waiting, or None when the wait is over.
Step = Callable[[Cluster], str | None]

_REMOVAL_SECONDS = 600.0
_NOTICE_SECONDS = 60
# How long to keep retrying when Kubernetes refuses a request or the connection seems to be missing.
_REFUSAL_SECONDS = 20
_LONGEST_POLL = 10


class _Waiting:
    """Repeats a step, and logs the reason for the wait whenever it changes and at least once a minute."""

    def __init__(self, what: str, ref: ClusterRef, log: Log) -> None:
        self.what, self.ref, self.log, self.reason = what, ref, log, ""
        self._cluster: Cluster | None = None
        self._since, self._logged_at, self._refused_at = time.monotonic(), -math.inf, math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def delay(self) -> float:
        return min(_LONGEST_POLL, max(0.5, self.seconds / 30))

    def is_over(self, step: Step, refusals: float = _REFUSAL_SECONDS) -> bool:
        """Run `step` once, and return whether the wait is over.

        If Kubernetes is unreachable, the wait continues. If it refuses the request, the wait continues for `refusals`
        seconds, and then the error is raised.
        """
        try:
            self._cluster = self._cluster or open_cluster(self.ref, self.log)
            reason, self._refused_at = step(self._cluster), math.inf
        except ClusterUnreachableError as error:
            reason = error.message
        except ConfigurationError as error:
            reason, self._cluster, self._refused_at = error.message, None, min(self._refused_at, time.monotonic())
            if time.monotonic() - self._refused_at >= refusals:
                raise
        if reason and (reason != self.reason or time.monotonic() - self._logged_at >= _NOTICE_SECONDS):
            self.log.info("%s", f"[rayxla] Waiting for {self.what} {self.ref} ({self.seconds:.0f} s). {reason}")
            self.reason, self._logged_at = reason, time.monotonic()
        return reason is None


class Startup(_Waiting):
    def __init__(self, start: ClusterStart, log: Log) -> None:
        super().__init__("cluster", start.ref, log)
        self.start = start
        self._ready: ClusterRef | None = None

    def attempt(self, step: Step, refusals: float = 0) -> bool:
        """Like `is_over`, but raises if the wait is not over by the deadline."""
        if self.is_over(step, refusals):
            return True
        if time.time() >= self.start.deadline:
            raise StartupTimeoutError(f"Cluster {self.ref} did not answer within {self.start.limit}. {self.reason}")
        return False

    def poll(self) -> ClusterRef | None:
        """Check the cluster once. Returns it if its dashboard answers, and raises if it can no longer start."""
        return self._ready if self.attempt(self._check_cluster, _REFUSAL_SECONDS) else None

    def _check_cluster(self, cluster: Cluster) -> str | None:
        job, clusters, pods = cluster.job(), cluster.clusters(), cluster.pods()
        if job is None or status.is_being_deleted(job):
            raise RayXLAError(f"Cluster {self.ref} was deleted while it started.")
        if ended := status.why_ended(job, self.ref, time.time()):
            raise ended
        if reason := status.why_not_started(job, clusters):
            return reason
        name, obstacles = status.cluster_name(job), status.obstacles(clusters, pods)
        if (address := status.dashboard_address(job, pods)) is None:
            no_pod = f"It has no pod yet. See `kubectl describe raycluster {name} -n {self.ref.namespace}`."
            return " ".join(obstacles) or ("Its head is starting." if pods else no_pod)
        url = dashboard_url((self.start.dashboard_url or address).format(name=name, namespace=self.ref.namespace))
        ready = replace(self.ref, cluster_name=name, dashboard_url=url, expires_at=status.expires_at(job))
        try:
            ClusterClient(ready, self.log, cluster).job(LIFETIME_JOB_ID)
        except RayXLAError as error:
            hint = [] if self.start.dashboard_url else ["An Airflow outside Kubernetes needs dashboard_url."]
            return " ".join([*obstacles, f"{error.message.rstrip('.')}.", *hint])
        self._ready = ready
        return None


def remove(ref: ClusterRef, log: Log, seconds: float = _REMOVAL_SECONDS) -> None:
    """Delete the cluster, and return once its last pod is gone. Raises if that is not confirmed in time."""
    waiting = _Waiting("the removal of cluster", ref, log)
    while not waiting.is_over(Cluster.remove):
        if waiting.seconds >= seconds:
            raise ClusterUnreachableError(f"The removal of cluster {ref} is not confirmed. {waiting.reason}")
        time.sleep(waiting.delay())
    log.info("[rayxla] Cluster %s is gone.", ref)


def remove_if_abandoned(start: ClusterStart, log: Log) -> bool:
    """Start deleting the cluster if a person cleared or marked its task, and return whether that was the case."""
    state = TaskNotes(start.task).state()
    if (reason := why_abandoned(state)) is None:
        log.info("[rayxla] The task is still %s, so cluster %s is left as it is.", state, start.ref)
        return False
    log.info("[rayxla] Removing cluster %s: %s.", start.ref, reason)
    open_cluster(start.ref, log).remove()
    return True
