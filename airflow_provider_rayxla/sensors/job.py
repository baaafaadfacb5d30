"""Waiting for a Ray job that something else submitted."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.execution.xcom import URL_KEY
from airflow_provider_rayxla.links.job import RayJobLink
from airflow_provider_rayxla.operators.base import UsesRay, wants_deferral
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, from_json
from airflow_provider_rayxla.protocol.errors import DeadlineError, JobFailedError, RayXLAError
from airflow_provider_rayxla.protocol.task import Event, Watch
from airflow_provider_rayxla.triggers.job import RayJobTrigger

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.watcher import Watcher


class RayJobSensor(UsesRay, BaseSensorOperator):
    """Waits for a job, and never stops it. It succeeds when the job does, and otherwise fails without retries.

    It also takes the arguments of Airflow's sensors.

    :param job_id: The job to wait for, as `RayJobOperator` returns it.
    :param deferrable: Wait in the triggerer instead of on an Airflow worker. `None` follows `[operators]
        default_deferrable`.
    :param poke_interval: Seconds between two polls of the job.
    """

    template_fields: Sequence[str] = ("job_id", "ray_conn_id", "ray_cluster")
    operator_extra_links = (RayJobLink(),)

    def __init__(
        self,
        *,
        job_id: Any,
        ray_conn_id: str = "ray_default",
        ray_cluster: Any = None,
        deferrable: bool | None = None,
        poke_interval: timedelta | float = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)
        self.job_id = job_id
        self.set_ray(ray_conn_id, ray_cluster)
        self.deferrable = wants_deferral(deferrable)
        self._watcher: Watcher | None = None

    def _open(self, context: Any) -> Watcher:
        from airflow_provider_rayxla.execution.task_instance import describe_task, open_watcher
        from airflow_provider_rayxla.execution.watcher import CURSOR_KEY

        if self._watcher is None:
            job_id = arguments.as_uri("job_id", self.job_id, "job_id")
            task, (conn_id, cluster) = describe_task(context), self.read_ray()
            watch = Watch(
                job_id, conn_id, task, time.time(), poll_interval=self.poke_interval, owned=False, cluster=cluster
            )
            self._watcher = open_watcher(watch, self.log)
            self._watcher.notes.set(CURSOR_KEY, {})
            self._watcher.notes.set(URL_KEY, self._watcher.job.client.dashboard.job_url(job_id))
        return self._watcher

    def poke(self, context: Any) -> bool:
        with as_task_failure(context, final=JobFailedError):
            watcher = self._open(context)
            if (outcome := watcher.poll()) is not None:
                watcher.job.conclude(outcome)
            return outcome is not None

    def execute(self, context: Any) -> None:
        if not self.deferrable:
            super().execute(context)
            return
        limit = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        with as_task_failure(context):
            watch = replace(self._open(context).watch, deadline=time.time() + limit)
        self.defer(trigger=RayJobTrigger.of(watch), method_name="execute_complete")

    def execute_complete(self, context: Any, event: Json) -> None:
        fired = from_json(Event, event)
        # A sensor has no store, so the error of a failed job is always in the outcome.
        if fired.outcome.error is None:
            return
        error = RayXLAError.from_json(fired.outcome.error)
        if isinstance(error, DeadlineError):
            raise AirflowSensorTimeout(f"Job {fired.watch.job_id} has not ended within the sensor's timeout.")
        with as_task_failure(context, final=JobFailedError):
            raise error
