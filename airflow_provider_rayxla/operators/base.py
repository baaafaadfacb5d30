"""The base of every operator that runs a Ray job."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, conf
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.links.job import RayJobLink
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, digest

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.job import Job
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.execution.watcher import Watch
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission

Duration = timedelta | float | str


@dataclass(frozen=True)
class Plan:
    """What a try wants done.

    `identity` holds the rendered arguments that decide whether an earlier job is the same job. `prepare` is called
    only if a job is submitted. `ready` is a result that needs no job. `result_usable` is false when an earlier job's
    result is known to be out of date. `watch` adds to the fields of the job's `Watch`.
    """

    identity: Json
    prepare: Callable[[Job, Watch], Submission]
    ready: Json | None = None
    result_usable: bool = True
    wait: bool = True
    watch: Json = field(default_factory=dict)


def wants_deferral(deferrable: bool | str | None) -> bool:
    if deferrable is None:
        return bool(conf.getboolean("operators", "default_deferrable", fallback=False))
    return arguments.as_bool("deferrable", deferrable)


class BaseRayOperator(BaseOperator):
    """Runs one job per task instance. A subclass supplies `plan` and `finish`.

    The modules that do the work are imported when a task runs, so that parsing a DAG file stays cheap.
    """

    template_fields: Sequence[str] = ("ray_conn_id", "working_dir", "runtime_env", "poll_interval", "startup_timeout")
    template_fields_renderers: ClassVar[dict[str, str]] = {"runtime_env": "json"}
    operator_extra_links = (RayJobLink(),)
    ui_color = "#d6ebf7"

    def __init__(
        self,
        *,
        ray_conn_id: str = "ray_default",
        working_dir: str | Path | None = None,
        runtime_env: Json | str | None = None,
        deferrable: bool | None = None,
        poll_interval: Duration | None = None,
        startup_timeout: Duration = timedelta(minutes=30),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ray_conn_id = ray_conn_id
        self.working_dir = working_dir
        self.runtime_env = runtime_env
        self.deferrable = wants_deferral(deferrable)
        self.poll_interval = poll_interval
        self.startup_timeout = startup_timeout
        self._attempt: Attempt | None = None

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        raise NotImplementedError

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        """The task's return value, from the job's. It may run in another process than `plan` did."""
        raise NotImplementedError

    def execute(self, context: Any) -> Any:
        from airflow_provider_rayxla.execution.decision import Action

        # A point in time, because Airflow's own timer does not run while a task is deferred.
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        with self._trying(context) as attempt:
            environment = self._environment(context)
            plan = self.plan(attempt, environment)
            fingerprint = digest([plan.identity, self.ray_conn_id, str(self.working_dir), environment.runtime_env])
            if plan.ready is not None:
                return self._return_without_job(attempt, plan, fingerprint)
            decision = attempt.settle_earlier(fingerprint, result_usable=plan.result_usable)
            intended = self._watch(attempt, plan, deadline if plan.wait else None)
            watch, job = attempt.start(intended, fingerprint, lambda job: plan.prepare(job, intended))
            if not plan.wait or decision.action is Action.TAKE_RESULT:
                return self._return(attempt, job, {"succeeded": True})
            if self.deferrable:
                from airflow_provider_rayxla.triggers.job import RayJobTrigger

                self.defer(trigger=RayJobTrigger.of(watch), method_name="execute_complete")
            return self._return(attempt, job, attempt.wait(watch, job))

    def execute_complete(self, context: Any, event: Json) -> Any:
        with self._trying(context) as attempt:
            return self._return(attempt, attempt.reopen(event["watch"]), event["outcome"])

    def on_kill(self) -> None:
        if self._attempt is not None:
            self._attempt.on_kill()

    @contextmanager
    def _trying(self, context: Any) -> Iterator[Attempt]:
        from airflow_provider_rayxla.execution.task_try import Attempt

        with as_task_failure(context):
            self._attempt = Attempt(context, self.log)
            try:
                yield self._attempt
            except AirflowTaskTimeout as error:
                self._attempt.on_timeout(error)
                raise
            finally:
                self._attempt = None

    def _return(self, attempt: Attempt, job: Job, outcome: Json) -> Any:
        result = self.finish(attempt, job.conclude(outcome), job.job_id)
        attempt.mark_returned()
        return result

    def _return_without_job(self, attempt: Attempt, plan: Plan, fingerprint: str) -> Any:
        earlier, record = attempt.earlier, attempt.record
        if earlier is not None and not record.returned:
            if earlier.files and earlier.files.result():
                if fingerprint == record.fingerprint:
                    return self._return(attempt, earlier, {"succeeded": True})
            else:
                attempt.stop_earlier("the task no longer needs it", insist=False)
        return self.finish(attempt, plan.ready, None)

    def _environment(self, context: Any) -> Environment:
        from airflow_provider_rayxla.jobs.packaging.environment import Environment

        return Environment.of(
            base=Path(context["dag"].fileloc).parent,
            working_dir=arguments.optional_text("working_dir", self.working_dir),
            runtime_env=arguments.as_dict("runtime_env", self.runtime_env),
        )

    def _watch(self, attempt: Attempt, plan: Plan, deadline: float | None) -> Watch:
        from airflow_provider_rayxla.execution.decision import new_name
        from airflow_provider_rayxla.execution.watcher import Watch

        return Watch(
            job_id=new_name(attempt.task),
            ray_conn_id=arguments.as_text("ray_conn_id", self.ray_conn_id),
            task=attempt.task,
            submitted_at=time.time(),
            deadline=deadline,
            poll_interval=arguments.optional_seconds("poll_interval", self.poll_interval),
            startup_timeout=arguments.as_seconds("startup_timeout", self.startup_timeout),
            **plan.watch,
        )
