"""A KubeRay cluster for one DAG run: a setup task and its teardown."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from threading import Event, Thread
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, TriggerRule, XComArg
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.hooks.connections import KUBERNETES_CONN_ID
from airflow_provider_rayxla.operators.base import Duration, wants_deferral
from airflow_provider_rayxla.planning.arguments import Arguments, as_seconds, as_text
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import JobStoppedError, RayXLAError
from airflow_provider_rayxla.protocol.task import ClusterEvent, ClusterRef, ClusterStart, TaskRef
from airflow_provider_rayxla.triggers.cluster import RayClusterTrigger
from airflow_provider_rayxla.triggers.timing import earliest_firing

_RECORD_KEY = "rayxla_cluster"
_RESULT_KEY = "return_value"
# A create task that fails waits this long for its cluster to be removed. If that takes longer, the teardown task
# confirms it.
_BRIEF_SECONDS = 60


class RayClusterCreateOperator(BaseOperator):
    """Creates [a cluster for the run](kubernetes.md), and waits until its dashboard answers.

    Pass its whole result on as `ray_cluster`. It has the RayJob's `name` and `namespace`, the RayCluster's
    `cluster_name`, the `dashboard_url`, and `expires_at` in epoch seconds. Its other keys let later tasks find the
    cluster.

    :param manifest: A RayCluster, as a dict or the path of a YAML file.
    :param namespace: `None` takes the manifest's, then the connection's, then `default`.
    :param kubernetes_conn_id: The [connection](kubernetes.md#the-connection) to Kubernetes.
    :param max_lifetime: Kubernetes removes the cluster this long after its creation, whatever runs on it.
    :param dashboard_url: The dashboard's address for an Airflow outside Kubernetes. It may hold `{name}` and
        `{namespace}`.
    :param startup_timeout: How long to wait for the dashboard.
    :param deferrable: Wait in the triggerer instead of on an Airflow worker. `None` follows `[operators]
        default_deferrable`.
    """

    template_fields: Sequence[str] = (
        *("manifest", "namespace", "kubernetes_conn_id", "max_lifetime", "dashboard_url", "startup_timeout"),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"manifest": "json"}
    ui_color = "#d6ebf7"

    def __init__(
        self,
        *,
        manifest: dict[str, Any] | str | Path,
        namespace: str | None = None,
        kubernetes_conn_id: str = KUBERNETES_CONN_ID,
        max_lifetime: Duration = timedelta(hours=24),
        dashboard_url: str | None = None,
        startup_timeout: Duration = timedelta(minutes=30),
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.manifest = manifest
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.max_lifetime = max_lifetime
        self.dashboard_url = dashboard_url
        self.startup_timeout = startup_timeout
        self.deferrable = wants_deferral(deferrable)
        self.is_setup = True
        self._on_kill: Callable[[], None] | None = None

    def execute(self, context: Any) -> Json:
        from airflow_provider_rayxla.execution import cluster_waits
        from airflow_provider_rayxla.execution.task_instance import describe_task
        from airflow_provider_rayxla.jobs.packaging import zipped_dags
        from airflow_provider_rayxla.kuberay import manifest as manifests
        from airflow_provider_rayxla.planning.ray_cluster import as_manifest

        with as_task_failure(context):
            task, stored = describe_task(context), context["task_state_store"].get(_RECORD_KEY)
            earlier = from_json(ClusterRef, stored) if stored else None
            if earlier:
                self._record_cluster(context, earlier)
            given, base = Arguments(self), zipped_dags.folder_of(Path(context["dag"].fileloc))
            manifest = given.read("manifest", as_manifest, base, lambda text: self.render_template(text, context))
            start = self._start(task, manifest, earlier)
            body = manifests.ray_job(manifest, start.ref, task, given.read("max_lifetime", as_seconds))
            startup = cluster_waits.Startup(start, self.log)
            while not startup.attempt(lambda cluster: cluster.check(body)):
                time.sleep(startup.delay())
            if earlier and earlier.place != start.ref.place:
                cluster_waits.remove(earlier, self.log)
            self._record_cluster(context, start.ref)
            with self._removed_on_failure(start.ref), self._killable(start) as pause:
                while not startup.attempt(lambda cluster: cluster.ensure(body)):
                    pause(startup.delay())
                pause(0)
                if self.deferrable:
                    trigger = RayClusterTrigger(to_json(start), earliest_firing())
                    self.defer(trigger=trigger, method_name="execute_complete")
                while (ready := startup.poll()) is None:
                    pause(startup.delay())
                pause(0)
            return self._return(context, ready)

    def execute_complete(self, context: Any, event: Json) -> Json:
        fired = from_json(ClusterEvent, event)
        with as_task_failure(context), self._removed_on_failure(fired.ref):
            if fired.error:
                raise RayXLAError.from_json(fired.error)
        return self._return(context, fired.ref)

    def on_kill(self) -> None:
        if self._on_kill:
            self._on_kill()

    def _start(self, task: TaskRef, manifest: Json, earlier: ClusterRef | None) -> ClusterStart:
        from airflow_provider_rayxla.hooks.kubernetes import kubernetes_hook
        from airflow_provider_rayxla.kuberay import manifest as manifests
        from airflow_provider_rayxla.planning.ray_cluster import as_namespace, as_url_pattern

        given = Arguments(self)
        conn_id = given.read("kubernetes_conn_id", as_text)
        known = earlier is not None and earlier.kubernetes_conn_id == conn_id and earlier.connection_found
        hook, found = kubernetes_hook(conn_id, must_exist=known)
        namespace = given.optional("namespace", as_namespace) or as_namespace(
            "namespace", manifests.dig(manifest, "metadata", "namespace") or hook.get_namespace() or "default"
        )
        owner = earlier.owner if earlier else secrets.token_hex(16)
        ref = ClusterRef(manifests.name_for(task), namespace, conn_id, owner, found)
        limits = {"startup_timeout": given.read("startup_timeout", as_seconds)}
        if self.execution_timeout:
            limits["execution_timeout"] = self.execution_timeout.total_seconds()
        limit = min(limits, key=limits.__getitem__)
        url = given.optional("dashboard_url", as_url_pattern)
        return ClusterStart(ref, task, time.time() + limits[limit], f"{limit} ({limits[limit]:.0f} s)", url)

    def _record_cluster(self, context: Any, ref: ClusterRef) -> None:
        """Record the cluster before creating it, so that the next try and the teardown can always find it."""
        context["task_state_store"].set(_RECORD_KEY, to_json(ref))
        context["ti"].xcom_push(_RESULT_KEY, to_json(ref))

    @contextmanager
    def _removed_on_failure(self, ref: ClusterRef) -> Iterator[None]:
        """Remove the cluster if the block fails or times out."""
        from airflow_provider_rayxla.execution import cluster_waits

        try:
            yield
        except (RayXLAError, AirflowTaskTimeout):
            try:
                cluster_waits.remove(ref, self.log, _BRIEF_SECONDS)
            except RayXLAError as unconfirmed:
                self.log.warning("[rayxla] %s", unconfirmed)
            raise

    @contextmanager
    def _killable(self, start: ClusterStart) -> Iterator[Callable[[float], None]]:
        """Yield a sleep function that raises once a person has cleared or marked the task."""
        from airflow_provider_rayxla.execution import cluster_waits

        abandoned, killers = Event(), []

        def remove() -> None:
            if cluster_waits.remove_if_abandoned(start, self.log):
                abandoned.set()

        def on_kill() -> None:
            # This runs in a signal handler, which may have interrupted a request to Airflow. Removing the cluster needs
            # the lock that this request holds, so it is done in another thread.
            killers.append(Thread(target=remove))
            killers[-1].start()

        def pause(seconds: float) -> None:
            abandoned.wait(seconds)
            while killers:
                killers.pop().join()
            if abandoned.is_set():
                raise JobStoppedError("The task was cleared or marked, and its cluster is removed.")

        self._on_kill = on_kill
        try:
            yield pause
        finally:
            self._on_kill = None

    def _return(self, context: Any, ref: ClusterRef) -> Json:
        self.log.info("[rayxla] Cluster %s answers at %s.", ref, ref.dashboard_url)
        result = to_json(ref)
        for key, item in {_RESULT_KEY: result, **result}.items():
            context["ti"].xcom_push(key, item)
        return result


class RayClusterDeleteOperator(BaseOperator):
    """The teardown of a `RayClusterCreateOperator`. It succeeds once the cluster's last pod is gone.

    It is set downstream of every task that uses the same cluster and is defined before it.

    :param ray_cluster: The result of the `RayClusterCreateOperator`.
    """

    template_fields: Sequence[str] = ("ray_cluster",)
    template_fields_renderers: ClassVar[dict[str, str]] = {"ray_cluster": "json"}
    ui_color = "#d6ebf7"

    def __init__(self, *, ray_cluster: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ray_cluster = ray_cluster
        self._creators = _task_ids(ray_cluster)
        self.as_teardown()
        dag = self.get_dag()
        if not dag:
            return
        for task in dag.tasks:
            given = getattr(task, "partial_kwargs", vars(task)).get("ray_cluster")
            if not task.is_teardown and self._creators & _task_ids(given):
                task >> self

    def as_teardown(self, **options: Any) -> Any:
        super().as_teardown(**options)
        # With Airflow's default rule for teardowns, the cluster would not be removed if the setup task was killed, or
        # was marked failed between two tries.
        self.trigger_rule = TriggerRule.ALL_DONE
        return self

    def execute(self, context: Any) -> None:
        from airflow_provider_rayxla.execution import cluster_waits
        from airflow_provider_rayxla.planning.ray_cluster import as_cluster

        with as_task_failure(context):
            if self.ray_cluster is None and self._creators:
                self.log.warning(
                    "[rayxla] The create task's last try named no cluster, so none is removed. "
                    "If an earlier try made one, clear that task, or leave the cluster to its max_lifetime."
                )
                return
            cluster_waits.remove(Arguments(self).read("ray_cluster", as_cluster, ready=False), self.log)


def _task_ids(argument: Any) -> set[str]:
    return {task.task_id for task, _ in argument.iter_references()} if isinstance(argument, XComArg) else set()
