"""Access to a task instance and its job, in ways that work in both a task's process and the triggerer."""

from contextvars import copy_context
from threading import Thread
from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.sdk.execution_time.xcom import XCom

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.job import Job
from airflow_provider_rayxla.execution.tracking import Tracker
from airflow_provider_rayxla.execution.watcher import Watcher
from airflow_provider_rayxla.hooks.kubernetes import ClusterClient
from airflow_provider_rayxla.hooks.ray import RayHook
from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.jobs.client import JobsClient
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.protocol.task import TaskRef, Watch
from airflow_provider_rayxla.protocol.tracking import KILLED
from airflow_provider_rayxla.store.job_files import JobFiles

# In these states the task instance, or a later try of it, is still responsible for the job.
_ATTENDED = ("running", "deferred", "up_for_retry")


def _bundle_version(bundle: Any) -> str | None:
    if not getattr(bundle, "supports_versioning", False):
        return None
    # A DAG run that is not pinned to a version of the bundle uses the latest one.
    version = bundle.version or bundle.get_current_version()
    return version and str(getattr(version, "version", version))


def describe_task(context: Any) -> TaskRef:
    ti, run = context["ti"], context["dag_run"]
    when, index = run.logical_date or run.run_after, -1 if ti.map_index is None else ti.map_index
    version = _bundle_version(getattr(ti, "bundle_instance", None))
    return TaskRef(ti.dag_id, ti.run_id, ti.task_id, index, ti.try_number, when.isoformat() if when else None, version)


class TaskNotes:
    """A task instance's XCom and state. A trigger has no `ti` object, so this calls the SDK's runtime directly."""

    def __init__(self, task: TaskRef) -> None:
        self._where = {key: getattr(task, key) for key in ("dag_id", "run_id", "task_id", "map_index")}

    def get(self, key: str) -> Any:
        return XCom.get_one(key=key, **self._where)

    def set(self, key: str, value: Any) -> None:
        XCom.set(key=key, value=xcom.masked(value, key), **self._where)

    def state(self) -> str | None:
        dag_id, run_id, task_id, map_index = self._where.values()
        states = RuntimeTaskInstance.get_task_states(dag_id, map_index, [task_id], run_ids=[run_id])
        state = next(iter(states.get(run_id, {}).values()), None)
        return None if state is None else str(getattr(state, "value", state))


def open_job(watch: Watch, log: Log) -> Job:
    def connect() -> tuple[JobsClient, JobFiles | None]:
        connection = StoreConnection(watch.aws_conn_id, watch.gcp_conn_id, must_exist=watch.aws_conn_found)
        files = JobFiles(connection.open(watch.store), watch.job_id) if watch.store else None
        return ClusterClient(watch.cluster, log) if watch.cluster else RayHook(watch.ray_conn_id).get_conn(), files

    may_have_keys = watch.store is not None and watch.forwarded is not False
    return Job(watch.job_id, *connect(), log, may_have_keys=may_have_keys, connect=connect)


def open_watcher(watch: Watch, log: Log) -> Watcher:
    return Watcher(watch, open_job(watch, log), TaskNotes(watch.task))


def why_abandoned(state: str | None) -> str | None:
    """Describe how a person ended the task, or return None if the task is still active.

    Airflow also calls `on_kill` when a worker is evicted and when a trigger moves to another triggerer. In those cases
    the work must keep running, and only the task's state tells them apart from a Clear or a mark.
    """
    if state in _ATTENDED:
        return None
    return f"the task was {f'marked {state}' if state in ('failed', 'success', 'skipped') else 'cleared'}"


def end_tracking(watch: Watch, job: Job, status: str) -> None:
    """End the job's run in MLflow, if it has one."""
    if tracker := Tracker.of(watch, job, lambda key, value: None):
        tracker.end(watch.job_id, status)


def stop_if_abandoned(watch: Watch, job: Job, seconds: float) -> bool:
    """Stop the job if a person cleared or marked its task, and return whether that was the case."""
    state = TaskNotes(watch.task).state()
    if (reason := why_abandoned(state)) is None:
        job.log.info("[rayxla] The task is still %s, so job %s is left running.", state, job.job_id)
        return False
    # In a thread, since Airflow gives a killed task only a few seconds, and MLflow may hang.
    ending = Thread(target=copy_context().run, args=(end_tracking, watch, job, KILLED), daemon=True)
    ending.start()
    job.stop(reason, seconds)
    ending.join(seconds)
    # The workers write their last values as they stop.
    end_tracking(watch, job, KILLED)
    return True
