"""Creating and removing the objects of one cluster. Each step is safe to repeat, even if its reply was lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.kuberay import status
from airflow_provider_rayxla.kuberay.manifest import DIGEST_ANNOTATION, OWNER_LABEL, dig
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.task import ClusterRef

if TYPE_CHECKING:
    from airflow_provider_rayxla.kuberay.api import Kubernetes


@dataclass
class Cluster:
    ref: ClusterRef
    api: Kubernetes
    log: Log

    def job(self) -> Json | None:
        """Our RayJob, or None. A RayJob of the same name with another owner is ignored."""
        job = self.api.job(self.ref.name)
        return job if job and self._is_ours(job) else None

    def clusters(self) -> list[Json]:
        return self.api.clusters(f"{OWNER_LABEL}={self.ref.owner}")

    def pods(self) -> list[Json]:
        return self.api.pods(f"{OWNER_LABEL}={self.ref.owner}")

    def check(self, body: Json) -> None:
        """Raise unless KubeRay is installed and we have every permission that `body` needs."""
        self.api.check_rights(status.wants_token(body["spec"]["rayClusterSpec"]))
        self.job()

    def ensure(self, body: Json) -> str | None:
        """Take one step towards creating the RayJob `body`.

        Returns what is still in the way, or None once it exists.
        """
        job = self.api.job(self.ref.name)
        if job and not self._is_ours(job):
            raise ConfigurationError(
                f"The RayJob {self.ref} exists, and this task did not make it. It may be of another Airflow, or of a "
                "deleted run with the same id. Choose another namespace, or if nothing uses it, run "
                f"`kubectl delete rayjob {self.ref.name} -n {self.ref.namespace}`."
            )
        if job and not status.is_being_deleted(job):
            same = _digest(job) == _digest(body)
            if same and not status.has_ended(job):
                self.log.info("[rayxla] Cluster %s already exists, and is reused.", self.ref)
                return None
            why = "it has ended" if same else "its manifest or max_lifetime changed"
            self.log.info("[rayxla] Replacing cluster %s: %s.", self.ref, why)
        if left := self._remove(job):
            return f"The earlier cluster is being removed. {left}"
        if self.api.create_job(body) is None:
            return "Its name was taken a moment ago."
        self.log.info("[rayxla] Created cluster %s.", self.ref)
        return None

    def remove(self) -> str | None:
        """Take one step towards removing the cluster. Returns what is left of it, or None once it is gone."""
        job = self.api.job(self.ref.name)
        if job and not self._is_ours(job):
            self.log.warning("[rayxla] A RayJob %s that this run did not make is left as it is.", self.ref)
            job = None
        return self._remove(job)

    def _remove(self, job: Json | None) -> str | None:
        if job and not status.is_being_deleted(job):
            self.api.delete_job(job)
        kinds = {"RayJob": [job] if job else [], "RayCluster": self.clusters(), "pod": self.pods()}
        left = [f"{kind} {one['metadata']['name']}" for kind, objects in kinds.items() for one in objects]
        return f"Still there: {name_some(left)}." if left else None

    def _is_ours(self, job: Json) -> bool:
        return bool(dig(job, "metadata", "labels", OWNER_LABEL) == self.ref.owner)


def _digest(job: Json) -> str | None:
    return dig(job, "metadata", "annotations", DIGEST_ANNOTATION)  # type: ignore[no-any-return]
