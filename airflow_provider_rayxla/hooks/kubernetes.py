"""Access to a DAG run's cluster: to Kubernetes through its provider's hook, and to Ray with KubeRay's token."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import httpx
from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.hooks.connections import KUBERNETES_CONN_ID, find_connection
from airflow_provider_rayxla.jobs.address import Dashboard
from airflow_provider_rayxla.jobs.client import JobInfo, JobsClient
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.kuberay import status
from airflow_provider_rayxla.kuberay.cluster import Cluster
from airflow_provider_rayxla.kuberay.manifest import dig
from airflow_provider_rayxla.protocol.errors import (
    ClusterGoneError,
    ClusterUnreachableError,
    ConfigurationError,
    JobLostError,
    RayXLAError,
)
from airflow_provider_rayxla.protocol.task import ClusterRef

if TYPE_CHECKING:
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook

# The hook loads a connection into a global variable of the Kubernetes client, so a triggerer's threads must take turns.
_LOADING = threading.Lock()


def kubernetes_hook(conn_id: str, *, must_exist: bool = False) -> tuple[KubernetesHook, bool]:
    """Return the hook, and whether its connection exists. If the default one does not, the machine's settings apply."""
    try:
        from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
    except ImportError as error:
        raise ConfigurationError(
            f"A cluster on Kubernetes needs `pip install 'airflow-provider-rayxla[kubernetes]'` in Airflow: {error}."
        ) from None
    connection = find_connection(conn_id)
    if connection is None and (must_exist or conn_id != KUBERNETES_CONN_ID):
        raise ConfigurationError(f"There is no connection {conn_id!r}. Add one of type `kubernetes`.")
    hook = KubernetesHook(conn_id)
    # Give the hook the connection that was found. If its own look-up failed, it would fall back to another Kubernetes
    # cluster, where our Ray cluster would seem to be gone.
    hook.conn_extras = connection.extra_dejson if connection else {}
    return hook, connection is not None


def open_cluster(ref: ClusterRef, log: Log) -> Cluster:
    hook, _ = kubernetes_hook(ref.kubernetes_conn_id, must_exist=ref.connection_found)
    from airflow_provider_rayxla.kuberay.api import Kubernetes

    try:
        with _LOADING:
            return Cluster(ref, Kubernetes(hook.api_client, ref.namespace), log)
    except Exception as error:
        # A parser's message would quote the kubeconfig.
        detail = error if type(error).__name__ in ("ConfigException", "AirflowException") else type(error).__name__
        raise ConfigurationError(f"The connection {ref.kubernetes_conn_id!r} cannot be used: {detail}") from None


class ClusterClient(JobsClient):
    """A client for a DAG run's own cluster. If that cluster is gone, it reports that a job does not exist.

    Before the first request and after each failed one, it asks Kubernetes for the cluster's state and token.
    """

    def __init__(self, ref: ClusterRef, log: Log, cluster: Cluster | None = None) -> None:
        assert ref.dashboard_url is not None
        super().__init__(Dashboard(ref.dashboard_url))
        self.ref, self._log, self._opened, self._is_checked = ref, log, cluster, False

    @cached_property
    def _cluster(self) -> Cluster:
        return self._opened or open_cluster(self.ref, self._log)

    def _token_advice(self) -> str:
        return "Ray's token is known only if the manifest sets spec.authOptions.mode to `token`."

    def _check_cluster_and_get_token(self) -> None:
        job = self._cluster.job()
        if ended := status.why_ended(job, self.ref, time.time()):
            pods = self._cluster.pods()
            if any(dig(pod, "metadata", "labels", "ray.io/cluster") == self.ref.cluster_name for pod in pods):
                raise ClusterUnreachableError(f"Cluster {self.ref} is being removed, and still has pods")
            raise ended
        if job and (secret := status.secret_name(job)):
            token = self._cluster.api.token(secret)
            mask_secret(token)
            self._http.headers["Authorization"] = f"Bearer {token}"
        self._is_checked = True

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        if not self._is_checked:
            self._check_cluster_and_get_token()
        try:
            with super()._open(method, path, **options) as response:
                yield response
        except RayXLAError:
            # Check with Kubernetes after any error, even a refusal, because an ingress may give any answer for a
            # backend that is gone.
            with suppress(ClusterUnreachableError, ConfigurationError):
                self._check_cluster_and_get_token()
            raise

    def job(self, job_id: str) -> JobInfo | None:
        try:
            return super().job(job_id)
        except (ClusterGoneError, JobLostError):
            return None

    def why_ended(self) -> RayXLAError | None:
        with suppress(RayXLAError):
            return status.why_ended(self._cluster.job(), self.ref, time.time())
        return None

    def obstacles(self) -> list[str]:
        with suppress(RayXLAError):
            return status.obstacles(self._cluster.clusters(), self._cluster.pods())
        return []
