"""Submitting and stopping a job over a network that loses requests and replies."""

import math
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from airflow_provider_rayxla.execution.decision import Found
from airflow_provider_rayxla.hooks.store import has_forwarded_keys
from airflow_provider_rayxla.jobs.client import JobInfo, JobsClient
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.protocol.clock import Clock
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import (
    REFUSALS,
    ClusterUnreachableError,
    JobFailedError,
    RayXLAError,
    StoreError,
)
from airflow_provider_rayxla.protocol.job import JobResult
from airflow_provider_rayxla.protocol.task import Outcome
from airflow_provider_rayxla.store.job_files import JobFiles

T = TypeVar("T")

# How long the dashboard may be unreachable before a try gives up. The job keeps running, and the next try finds it.
OUTAGE_SECONDS = 600.0
# How long to retry a refused request, reading the connections again each time. A `Watcher` has its own, longer limit.
_REFUSAL_SECONDS = 20.0
_ACTOR_SECONDS = 60.0
_PENDING_SECONDS = 1.0
_REMOVAL_SECONDS = 15.0
# Ray checks on a job once a second. If we delete the job's record before Ray has seen it end, Ray writes a new record
# with the status FAILED. So we wait this long first.
_PAUSE_BEFORE_DELETE_SECONDS = 3.0

# Kills the supervisor actor of a job. It uses private names of Ray, and tests/execution/test_stopping.py fails if they
# change.
_END_SUPERVISOR = (
    "import ray, sys; from ray.dashboard.modules.job import common; ray.init(); "
    "name = common.JOB_ACTOR_NAME_TEMPLATE.format(job_id=sys.argv[1]); "
    "ray.kill(ray.get_actor(name, namespace=common.SUPERVISOR_ACTOR_RAY_NAMESPACE))"
)


@dataclass
class Job:
    """One job on one cluster."""

    job_id: str
    client: JobsClient
    # None for a job that has no store.
    files: JobFiles | None
    log: Log
    clock: Clock = time
    # Whether the job may have been given Airflow's credentials. Ray's record of the job would show them, so that record
    # is deleted once the job has ended.
    may_have_keys: bool = False
    # Makes a new `client` and `files` from Airflow's connections.
    connect: Callable[[], tuple[JobsClient, JobFiles | None]] | None = None

    def reconnect(self) -> None:
        """Read the connections again, whose token or keys may have been rotated. If that fails, the old ones stay."""
        if self.connect:
            with suppress(Exception):
                self.client, self.files = self.connect()

    def submit(self, request: Json, archives: Sequence[Archive], seconds: float = OUTAGE_SECONDS) -> None:
        """Submit the job exactly once, even if a request or its reply is lost.

        Ray accepts each job id only once, so after a failure it is enough to ask whether Ray has this id.
        """

        def attempt() -> None:
            # If Ray's record was deleted because it held credentials, only the store shows that the job has already
            # run.
            if self.client.job(self.job_id) is None and not (self.may_have_keys and self._has_reported()):
                for archive in archives:
                    self.client.ensure_package(archive)
                try:
                    self.client.submit({**request, "submission_id": self.job_id})
                except Exception as error:
                    if getattr(error, "retry_after", 0) or self.client.job(self.job_id) is None:
                        raise

        self._with_retries(attempt, seconds, refusals=0)

    def find(self) -> Found:
        """What became of the job. Raises if that cannot be known: guessing could start a second one."""

        def look() -> Found:
            if self.files and self.files.result():
                return Found.SUCCEEDED
            if self.files and self.files.error():
                return Found.ENDED
            info = self.client.job(self.job_id)
            if info and not info.ended:
                return Found.STOPPING if self.files and self.files.stop_reason() else Found.RUNNING
            succeeded = self.files.result() if self.files else info and info.status == "SUCCEEDED"
            return Found.SUCCEEDED if succeeded else Found.ENDED

        try:
            return self._with_retries(look)
        except REFUSALS as error:
            raise self.unseen(error) from None

    def unseen(self, error: RayXLAError) -> RayXLAError:
        """Make `error` retryable. We could not see the job, but it may still run, and the next try can attach to it."""
        if error.retryable:
            return error
        kind = StoreError if isinstance(error, StoreError) else ClusterUnreachableError
        return kind(f"{error.message} Job {self.job_id} is left as it is, for the next try to find.")

    def conclude(self, outcome: Outcome) -> Any:
        """Return the job's result or raise its error, given the outcome from a `Watcher`."""
        self.remove_keys()
        if outcome.succeeded:
            stored = self._with_retries(lambda: self.files.result() if self.files else JobResult(None))
            if stored is None:
                raise JobFailedError(f"The result of job {self.job_id} has gone from the store.")
            return stored.value
        if outcome.error:
            raise RayXLAError.from_json(outcome.error)
        error = self._with_retries(lambda: self.files and self.files.error())
        raise error or JobFailedError(f"Job {self.job_id} failed.")

    def stop(self, reason: str, seconds: float = OUTAGE_SECONDS) -> None:
        """Stop the job, and return once it and its actors are gone. Raises if that is not confirmed in time."""
        # In a thread, because a store that hangs must not use up the few seconds that Airflow gives a killed task.
        request = threading.Thread(target=self._request_stop, args=(reason,), daemon=True)
        request.start()
        request.join(1)
        deadline = self.clock.monotonic() + seconds
        announced = False
        cancel_at = self.clock.monotonic() + _PENDING_SECONDS
        while (info := self._with_retries(self._ask_to_stop, deadline - self.clock.monotonic())) and not info.ended:
            if not announced:
                self.log.info("[rayxla] Stopping job %s: %s.", self.job_id, reason)
                announced = True
            if info.status == "PENDING" and self.clock.monotonic() > cancel_at:
                cancel_at = math.inf
                self._cancel_pending(deadline - self.clock.monotonic())
            if self.clock.monotonic() > deadline:
                raise ClusterUnreachableError(f"Job {self.job_id} is still {info.status} after it was told to stop.")
            self.clock.sleep(0.25)
        if info and info.driver_id:
            self._await_actors(info.driver_id, min(deadline, self.clock.monotonic() + _ACTOR_SECONDS))
        request.join(max(0, min(10, deadline - self.clock.monotonic())))
        if announced:
            self.log.info("[rayxla] Job %s has stopped.", self.job_id)
        # Skip the usual pause, because a task that is being killed has only a few seconds left.
        self.remove_keys(pause=0)

    def remove_keys(self, pause: float = _PAUSE_BEFORE_DELETE_SECONDS) -> None:
        """Delete Ray's record of the job if the job has ended and was given credentials.

        The store keeps its outcome.
        """
        try:
            if self.may_have_keys:
                self._with_retries(lambda: self._remove_record(pause), _REMOVAL_SECONDS)
        except RayXLAError as error:
            self.log.warning(
                "[rayxla] Ray's record of job %s may still hold forwarded keys. Remove it with `ray job delete`. %s",
                *(self.job_id, error),
            )

    def _remove_record(self, pause: float) -> None:
        info = self.client.job(self.job_id)
        if info is None or not has_forwarded_keys(info.variable_names):
            return
        if not info.ended:
            if self._has_reported():
                raise ClusterUnreachableError(f"Job {self.job_id} has reported its end, but is still {info.status}")
            return
        if info.driver_id:
            # Wait for the job's actors first. They are found through the record, so the next try could not wait for
            # them.
            self._await_actors(info.driver_id, self.clock.monotonic() + _ACTOR_SECONDS)
        self.clock.sleep(pause)
        self.client.delete(self.job_id)
        self.log.info("[rayxla] Removed Ray's record of job %s, which held the forwarded keys.", self.job_id)

    def _has_reported(self) -> bool:
        return bool(self.files and (self.files.result() or self.files.error()))

    def _with_retries(
        self, action: Callable[[], T], seconds: float = OUTAGE_SECONDS, refusals: float = _REFUSAL_SECONDS
    ) -> T:
        """Retry `action` for `seconds` while the dashboard is unreachable, and for `refusals` while it is refused."""
        started, pause = self.clock.monotonic(), 0.0
        while True:
            try:
                return action()
            except (ClusterUnreachableError, *REFUSALS) as error:
                refused = isinstance(error, REFUSALS)
                limit = min(seconds, refusals) if refused else seconds
                if self.clock.monotonic() - started + error.retry_after > limit or (refused and not refusals):
                    raise
                if not pause:
                    self.log.warning("[rayxla] %s. Trying again for up to %.0f s.", str(error).rstrip("."), limit)
                pause = min(pause + 0.5, 5)
                self.clock.sleep(max(pause, error.retry_after))
                if refused:
                    self.reconnect()

    def _cancel_pending(self, seconds: float) -> None:
        """Remove a job that has not started from Ray's queue.

        Ray stops a job by calling its supervisor actor, which is not running yet for a pending job. The job would stay
        in the queue, and an autoscaler would start nodes for it. Only code on the cluster can remove it, so this
        submits a tiny job that does.
        """
        request = {
            "entrypoint": shlex.join(["python", "-c", _END_SUPERVISOR, self.job_id]),
            "metadata": {"cancels": self.job_id},
        }
        replace(self, job_id=f"cancel-{self.job_id}", files=None, connect=None).submit(request, [], seconds)

    def _request_stop(self, reason: str) -> None:
        for _ in range(2):
            with suppress(StoreError, *REFUSALS):
                return self.files.request_stop(reason) if self.files else None
            self.reconnect()
        return None

    def _ask_to_stop(self) -> JobInfo | None:
        # The stop is requested again on every call, because Ray can miss one while the job is PENDING.
        info = self.client.job(self.job_id)
        if info and not info.ended:
            self.client.stop(self.job_id)
        return info

    def _await_actors(self, driver_id: str, deadline: float) -> None:
        try:
            while alive := self.client.live_actors(driver_id):
                if self.clock.monotonic() > deadline:
                    break
                self.clock.sleep(0.25)
        except (RayXLAError, TypeError, KeyError) as error:
            # A gateway may expose only the Jobs API. It is safe to go on: the driver has exited, and Ray then ends its
            # actors.
            self.log.warning("[rayxla] Could not list the workers of job %s: %s", self.job_id, error)
            return
        if alive:
            raise ClusterUnreachableError(f"Job {self.job_id} has ended, but {alive} of its actors still run.")
