"""The base of every operator that runs a Ray job."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, BaseOperatorLink, conf
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.hooks.secret_names import airflow_secrets, note_rendering
from airflow_provider_rayxla.links.job import RayJobLink
from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_dict, as_seconds, as_text
from airflow_provider_rayxla.protocol.codec import Json, digest, from_json, to_json
from airflow_provider_rayxla.protocol.task import ClusterRef, Event, Outcome, TaskRef, Watch
from airflow_provider_rayxla.protocol.tracking import KILLED
from airflow_provider_rayxla.triggers.job import RayJobTrigger

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.job import Job
    from airflow_provider_rayxla.execution.task_try import TaskTry
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission
    from airflow_provider_rayxla.planning.plan import Plan

Duration = timedelta | float | str

# The fields, of any operator, that Airflow's UI shows as JSON.
_JSON_FIELDS = (
    *("runtime_env", "entrypoint_resources", "resources_per_worker", "scaling_kwargs", "op_args", "op_kwargs"),
    *("source", "read_options", "transform_kwargs", "fit_kwargs", "state_from", "splits", "dataset", "checkpoint"),
    *("model_kwargs", "object_args", "collate_kwargs", "datamodule_kwargs", "trainer_kwargs"),
    *("warm_start", "resume_from", "script", "extend_from", "ray_cluster", "metric_mode", "joins", "join_sources"),
)


def wants_deferral(deferrable: bool | str | None) -> bool:
    if deferrable is None:
        return bool(conf.getboolean("operators", "default_deferrable", fallback=False))
    return as_bool("deferrable", deferrable)


class UsesRay:
    """Chooses the cluster: the DAG run's own if `ray_cluster` is given, and otherwise that of `ray_conn_id`.

    :param ray_conn_id: The [connection](connections.md#ray) to the cluster.
    :param ray_cluster: The result of a `RayClusterCreateOperator`. The job then runs on [that cluster](kubernetes.md),
        and `ray_conn_id` is not read.
    """

    def set_ray(self, ray_conn_id: str, ray_cluster: Any) -> None:
        self.ray_conn_id, self.ray_cluster = ray_conn_id, ray_cluster
        # Remembered before templates are rendered. If `ray_cluster` renders to None, the task must fail instead of
        # sending its job to the cluster of `ray_conn_id`.
        self._has_own_cluster = ray_cluster is not None

    def read_ray(self) -> tuple[str, ClusterRef | None]:
        from airflow_provider_rayxla.planning.ray_cluster import as_cluster

        given = Arguments(self)
        if self._has_own_cluster or given.has("ray_cluster"):
            return "", given.read("ray_cluster", as_cluster)
        return given.read("ray_conn_id", as_text), None


class BaseRayOperator(UsesRay, BaseOperator):
    """Runs one job per task instance. A subclass supplies `plan`, `submission` and `finish`.

    :param working_dir: The folder with your [code](arguments.md). With `None`, the code must be installed on the
        cluster.
    :param runtime_env: Passed to Ray: `pip`, `env_vars` and so on.
    :param deferrable: Wait in the triggerer instead of on an Airflow worker. `None` follows `[operators]
        default_deferrable`.
    :param poll_interval: How often the job is polled. `None` starts at 1 s, and grows to 10 s with the job's age.
    :param startup_timeout: How long to wait for resources. There is no default limit on run time.
    """

    template_fields: Sequence[str] = (
        *("ray_conn_id", "ray_cluster", "working_dir", "runtime_env", "poll_interval", "startup_timeout"),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"entrypoint": "bash", **dict.fromkeys(_JSON_FIELDS, "json")}
    operator_extra_links: Sequence[BaseOperatorLink] = (RayJobLink(),)
    ui_color = "#d6ebf7"

    def __init__(
        self,
        *,
        ray_conn_id: str = "ray_default",
        ray_cluster: Any = None,
        working_dir: str | Path | None = None,
        runtime_env: Json | str | None = None,
        deferrable: bool | None = None,
        poll_interval: Duration | None = None,
        startup_timeout: Duration = timedelta(minutes=30),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.set_ray(ray_conn_id, ray_cluster)
        self.working_dir = working_dir
        self.runtime_env = runtime_env
        self.deferrable = wants_deferral(deferrable)
        self.poll_interval = poll_interval
        self.startup_timeout = startup_timeout
        self._try: TaskTry | None = None

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        rendered = super().render_template(content, *args, **kwargs)
        if isinstance(content, str):
            note_rendering(content, rendered)
        return rendered

    def read_environment(self, base: Path, working_dir: str | None, runtime_env: Json) -> Environment:
        from airflow_provider_rayxla.jobs.packaging.environment import Environment

        return Environment.of(base, working_dir, runtime_env, airflow_secrets(), for_store=False)

    def plan(self, task_try: TaskTry, environment: Environment) -> Plan:
        raise NotImplementedError

    def submission(self, plan: Plan, watch: Watch) -> Submission:
        """The request to Ray. It is called only if a job is submitted, so it may write to the store."""
        raise NotImplementedError

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        """Make the task's return value from the job's result. After a deferral, this runs in a new process."""
        raise NotImplementedError

    def announce(self, task_try: TaskTry, watch: Watch) -> None:
        """Called when the try knows its job, which it is about to submit or has taken over."""

    def resume(self, task_try: TaskTry) -> None:
        """Called instead of `plan` when the task continues after a deferral."""

    def watch(self, task: TaskRef, plan: Plan, deadline: float | None) -> Watch:
        given, (ray_conn_id, cluster) = Arguments(self), self.read_ray()
        return Watch(
            job_id=task.new_name(),
            ray_conn_id=ray_conn_id,
            cluster=cluster,
            task=task,
            submitted_at=time.time(),
            deadline=deadline if plan.wait else None,
            poll_interval=given.optional("poll_interval", as_seconds),
            startup_timeout=given.read("startup_timeout", as_seconds),
            wants=plan.wants,
        )

    def execute(self, context: Any) -> Any:
        from airflow_provider_rayxla.execution.decision import Action
        from airflow_provider_rayxla.jobs.packaging import zipped_dags

        # The timeout is turned into a deadline, because Airflow's own timer does not run while a task is deferred.
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        with self._trying(context) as task_try:
            given, base = Arguments(self), zipped_dags.folder_of(Path(context["dag"].fileloc))
            environment = self.read_environment(
                base, given.optional("working_dir", as_text), given.read("runtime_env", as_dict)
            )
            plan = self.plan(task_try, environment)
            if task_try.record.pins:
                task_try.save()
            intended = self.watch(task_try.task, plan, deadline)
            where = intended.cluster.place if intended.cluster else self.ray_conn_id
            fingerprint = digest([plan.identity, where, str(self.working_dir), environment.runtime_env])
            if plan.ready is not None:
                return self._return_without_job(task_try, plan, fingerprint)
            decision = task_try.settle_earlier(fingerprint, result_usable=plan.result_usable)
            watch, job = task_try.start(
                intended, fingerprint, plan.memo, partial(self.submission, plan), partial(self.announce, task_try)
            )
            if not plan.wait or decision.action is Action.TAKE_RESULT:
                return self._return(task_try, job, Outcome(succeeded=True))
            if self.deferrable:
                self.defer(trigger=RayJobTrigger.of(watch), method_name="execute_complete")
            return self._return(task_try, job, task_try.wait(watch, job))

    def execute_complete(self, context: Any, event: Json) -> Any:
        with self._trying(context) as task_try:
            fired = from_json(Event, event)
            self.resume(task_try)
            return self._return(task_try, task_try.reopen(fired.watch), fired.outcome)

    def on_kill(self) -> None:
        if self._try is not None:
            self._try.on_kill()

    @contextmanager
    def _trying(self, context: Any) -> Iterator[TaskTry]:
        from airflow_provider_rayxla.execution.task_try import TaskTry

        with as_task_failure(context):
            self._try = TaskTry(context, self.log)
            try:
                yield self._try
            except AirflowTaskTimeout as error:
                self._try.on_timeout(error)
                raise
            except Exception:
                self._try.end_tracking()
                raise
            finally:
                self._try = None

    def _return(self, task_try: TaskTry, job: Job, outcome: Outcome) -> Any:
        result = self.finish(task_try.context, job.conclude(outcome), job.job_id)
        task_try.mark_returned()
        return result

    def _return_without_job(self, task_try: TaskTry, plan: Plan, fingerprint: str) -> Any:
        earlier, record = task_try.earlier, task_try.record
        if earlier is not None and not record.returned:
            if not (earlier.files and earlier.files.result()):
                task_try.stop_earlier("the task no longer needs it", insist=False)
                task_try.end_tracking(KILLED)
            elif fingerprint == record.fingerprint:
                return self._return(task_try, earlier, Outcome(succeeded=True))
            else:
                earlier.remove_keys()
        return self.finish(task_try.context, to_json(plan.ready), None)
