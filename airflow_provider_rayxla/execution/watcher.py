"""Watching a job until it ends. Blocking tasks and triggers both call `Watcher.poll`, and sleep in their own way."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from airflow_provider_rayxla.execution.job import OUTAGE_SECONDS, Job
from airflow_provider_rayxla.execution.tracking import Tracker
from airflow_provider_rayxla.jobs.client import JobInfo
from airflow_provider_rayxla.jobs.logs import Cursor, follow
from airflow_provider_rayxla.protocol import errors
from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.job import EXIT_CONFIGURATION, EXIT_DEADLINE
from airflow_provider_rayxla.protocol.progress import WAITING, Progress, slowdown
from airflow_provider_rayxla.protocol.secrets import hide_in_text, hide_values
from airflow_provider_rayxla.protocol.shape import describe_resources
from airflow_provider_rayxla.protocol.task import Outcome, Watch

PROGRESS_KEY = "rayxla_progress"
CURSOR_KEY = "rayxla_log_cursor"
_NOTICE_SECONDS = 60
_PUBLISH_SECONDS = 30
_TRACKING_SECONDS = 60
_LONGEST_POLL = 10
_STOP_SECONDS = 60
# Ray logs this error for each of these actors, although whoever started them keeps their arguments alive.
_FALSE_ALARM = re.compile(
    r"core_worker\.cc.*'(MapWorker\(|PredictingActor|PreemptionWatcher).* has constructor arguments in the object store"
)


class Notes(Protocol):
    """Values that outlive a deferral and that the UI can read: the task's XCom."""

    def get(self, key: str) -> Any: ...

    def set(self, key: str, value: Any) -> None: ...


def _failed(error: errors.RayXLAError) -> Outcome:
    return Outcome(succeeded=False, error=error.to_json())


def _without_timestamps(progress: Progress) -> Progress:
    return replace(progress, updated_at=None, advanced_at=None)


def explain(info: JobInfo | None, watch: Watch, now: float) -> errors.RayXLAError:
    """Explain from Ray's record why a job ended. An exit code is interpreted only if this package's code set it."""
    job_id = watch.job_id
    if info is None:
        return errors.JobLostError(f"The cluster does not know job {job_id}. Its head may have restarted.")
    if info.status == "STOPPED":
        return errors.JobStoppedError(f"Job {job_id} was stopped before it finished.")
    if info.status == "SUCCEEDED":
        return errors.JobFailedError(f"Job {job_id} exited without writing its result to the store.")
    detail = "\n".join(hide_in_text(info.message, info.secrets).strip().splitlines()[-20:])[-4000:]
    if info.exit_code == EXIT_DEADLINE and watch.owned and now > (watch.deadline or math.inf) - 60:
        return errors.DeadlineError(f"Job {job_id} ended itself at the task's execution_timeout.")
    if info.exit_code == EXIT_CONFIGURATION and watch.store:
        return errors.ConfigurationError(f"Job {job_id} could not start. Its last lines:", traceback=detail)
    if "low on memory" in info.message or info.exit_code in (-9, 137):
        return errors.OutOfMemoryError(f"Job {job_id} was killed, most often for lack of memory.", traceback=detail)
    if info.error_type == "RUNTIME_ENV_SETUP_FAILURE":
        return errors.JobFailedError(f"Job {job_id} could not set up its runtime_env.", traceback=detail)
    code = "" if info.exit_code is None else f" with exit code {info.exit_code}"
    return errors.JobFailedError(f"Job {job_id} failed{code}.", traceback=detail)


class Watcher:
    def __init__(self, watch: Watch, job: Job, notes: Notes) -> None:
        self.watch, self.job, self.notes, self.clock = watch, job, notes, job.clock
        self._cursor: Cursor | None = None
        self.last_line_count = 0
        self._group: str | None = None
        self._progress: Progress | None = None
        self._published = Progress()
        self._last_contact = self.clock.monotonic()
        self._done_at = {"tracking": self.clock.monotonic()}
        self._has_reached_ray = False
        self._quiet_until = self._published_at = -math.inf

    def delay(self) -> float:
        """Seconds until the next poll: short while a job is young, since most failures and small jobs end early."""
        now = self.clock.time()
        delay = self.watch.poll_interval or min(_LONGEST_POLL, max(1, (now - self.watch.submitted_at) / 30))
        delay = max(delay, min(OUTAGE_SECONDS / 4, self._quiet_until - self.clock.monotonic()))
        if self.watch.deadline is not None:
            delay = min(delay, max(0.1, self.watch.deadline - now))
        return min(delay, self.watch.orphan_timeout / 4)

    def poll(self) -> Outcome | None:
        """Check the job once. Returns the outcome, or None while the job is still running."""
        try:
            outcome = self._check_job()
        except errors.RayXLAError as error:
            outcome = self._handle_failed_check(error)
        if outcome and not outcome.succeeded:
            outcome = self._blame_ended_cluster(outcome) or outcome
        if outcome is None and self.watch.deadline is not None and self.clock.time() >= self.watch.deadline:
            outcome = self._give_up(errors.DeadlineError(f"Job {self.job.job_id} ran past the task's time limit."))
        if outcome is not None:
            self._enter_group(None)
        elif (tracker := Tracker.of(self.watch, self.job, self.notes.set)) and self._is_due(
            "tracking", _TRACKING_SECONDS
        ):
            self._enter_group(None)
            tracker.update()
        return outcome

    def _blame_ended_cluster(self, outcome: Outcome) -> Outcome | None:
        """If the cluster itself has ended, return that as the cause of the failure.

        While its cluster is being removed, a job can fail with all kinds of misleading errors.
        """
        if (ended := self.job.client.why_ended()) is None:
            return None
        own = errors.RayXLAError.from_json(outcome.error) if outcome.error else None
        with suppress(errors.RayXLAError):
            own = own or (self.job.files.error() if self.job.files else None)
        detail = f"The job's last error: {own}" if own and not isinstance(own, errors.JobLostError) else None
        return _failed(type(ended)(f"Job {self.job.job_id} was cut off. {ended.message}", traceback=detail))

    def _handle_failed_check(self, error: errors.RayXLAError) -> Outcome | None:
        """Handle a failure to check the job. That says nothing about the job, so an outage alone does not stop it."""
        self._prepare_next_request(error)
        # A refusal may be temporary if the connection has worked before. For an operator, submitting the job proved
        # that. For a sensor, only an earlier successful check does.
        doubtful = isinstance(error, errors.REFUSALS) and (self.watch.owned or self._has_reached_ray)
        if not (error.retryable or doubtful):
            return self._give_up(error)
        if self.clock.monotonic() - self._last_contact >= OUTAGE_SECONDS:
            return _failed(self.job.unseen(error))
        self._warn_throttled(
            "outage", f"{str(error).rstrip('.')}. Job {self.job.job_id} is left running; still watching."
        )
        return None

    def _prepare_next_request(self, error: Exception) -> None:
        """Honor a server's Retry-After, and read the connections again if their credentials may have changed."""
        if seconds := getattr(error, "retry_after", 0):
            self._quiet_until = self.clock.monotonic() + seconds
        if isinstance(error, (errors.StoreError, *errors.REFUSALS)):
            self.job.reconnect()

    def show_progress(self) -> None:
        """Publish the last report of a job that has ended."""
        self._exchange_with_store()
        if self._progress:
            self._publish(None)

    def _check_job(self) -> Outcome | None:
        self._exchange_with_store()
        try:
            if self.clock.monotonic() < self._quiet_until:
                raise errors.ClusterUnreachableError(f"{self.job.client.dashboard.url} asked us to wait (Retry-After)")
            info = self.job.client.job(self.job.job_id)
        except errors.RayXLAError:
            with suppress(errors.StoreError, *errors.REFUSALS):
                if outcome := self._stored_outcome():
                    self.show_progress()
                    return outcome
            self._publish(None)
            raise
        ended, self._has_reached_ray = info is None or info.ended, True
        if ended:
            self._exchange_with_store()
        self._publish(info)
        if info is not None:
            self._relay_output(info)
        if ended:
            if self.job.files is None and info and info.status == "SUCCEEDED":
                return Outcome(succeeded=True)
            return self._stored_outcome() or _failed(explain(info, self.watch, self.clock.time()))
        self._last_contact = self.clock.monotonic()
        if self._phase(info) == WAITING and self._is_due("obstacles", _NOTICE_SECONDS):
            for obstacle in self.job.client.obstacles():
                self._log_info(f"[rayxla] {obstacle}")
        return self._while_pending(info) if info and info.status == "PENDING" else None

    def _stored_outcome(self) -> Outcome | None:
        files = self.job.files
        if files and files.result():
            return Outcome(succeeded=True)
        return Outcome(succeeded=False) if files and files.error() else None

    def _exchange_with_store(self) -> None:
        if self.job.files is None:
            return
        try:
            if self._is_due("lease", min(60, self.watch.orphan_timeout / 8)):
                self.job.files.renew_lease(self.watch.deadline)
            progress = self.job.files.progress()
        except (errors.StoreError, *errors.REFUSALS) as error:
            self._prepare_next_request(error)
            self._done_at.pop("lease", None)
            self._warn_throttled("store", f"{str(error).rstrip('.')}. Still watching.")
            return
        if progress != self._progress:
            # New progress shows that the job is alive, even if the dashboard is unreachable.
            self._progress, self._last_contact = progress, self.clock.monotonic()

    def _while_pending(self, info: JobInfo) -> Outcome | None:
        waited = self.clock.time() - self.watch.submitted_at
        timed_out = self.watch.startup_timeout is not None and waited > self.watch.startup_timeout
        if not timed_out and (waited < 5 or not self._is_due("pending", _NOTICE_SECONDS)):
            return None
        text = hide_in_text(info.message, info.secrets)
        if self.watch.wants:
            text = f"It asks for {describe_resources(self.watch.wants)}"
            # A gateway may expose only the Jobs API, which does not list the cluster's resources.
            with suppress(errors.RayXLAError, TypeError, KeyError):
                text += f"; the cluster has {describe_resources(self.job.client.resources())}"
            text += "."
        if timed_out:
            message = f"Job {info.job_id} did not start within startup_timeout ({waited:.0f} s). {text}"
            return self._give_up(errors.StartupTimeoutError(message))
        self._log_info(f"[rayxla] The job has not started after {waited:.0f} s. {text}")
        return None

    def _give_up(self, error: errors.RayXLAError) -> Outcome:
        self._enter_group(None)
        if self.watch.owned:
            try:
                self.job.stop(error.message.rstrip("."), _STOP_SECONDS)
            except errors.RayXLAError as unconfirmed:
                error.message += f" Its stop is not confirmed: {unconfirmed}"
        return _failed(error)

    def _phase(self, info: JobInfo | None) -> str:
        if info and info.status == "PENDING":
            return WAITING if self.watch.wants else "installing"
        return self._progress.phase if self._progress else "starting" if self.job.files else "running"

    def _publish(self, info: JobInfo | None) -> None:
        """Copy the job's progress to where the UI and downstream tasks can read it."""
        if self.job.files is None:
            return
        # Until the job's first report, publish the watcher's own time, so that the UI can tell that the job is being
        # watched.
        reported = self._progress or Progress(updated_at=self.clock.time())
        progress = replace(reported, job_id=self.job.job_id, phase=self._phase(info))
        if not self._is_worth_publishing(progress, ended=info is not None and info.ended):
            return
        try:
            for key in ("checkpoint_uri", "artifacts_uri"):
                if getattr(progress, key) != getattr(self._published, key):
                    self.notes.set(key, getattr(progress, key))
            self.notes.set(PROGRESS_KEY, to_json(progress))
            self._published, self._published_at = progress, self.clock.monotonic()
        except Exception as error:
            self._warn_throttled("notes", f"Could not record progress in XCom: {error}")

    def _is_worth_publishing(self, progress: Progress, *, ended: bool) -> bool:
        before, slower = self._published, slowdown(self.clock.time() - self.watch.submitted_at)
        if progress == before or ended or progress.headline != before.headline:
            return progress != before
        pause = _LONGEST_POLL * slower if slower > 1 else 0
        moved = _without_timestamps(progress) != _without_timestamps(before)
        return self.clock.monotonic() - self._published_at >= (pause if moved else max(pause, _PUBLISH_SECONDS))

    def _relay_output(self, info: JobInfo) -> None:
        if info.node_id is None:
            return
        try:
            if self._cursor is None:
                saved = self.notes.get(CURSOR_KEY) or {}
                self._cursor = from_json(Cursor, saved.get(info.job_id, {}))
            lines = follow(lambda n, most: self.job.client.log_tail(info, n, most), self._cursor, final=info.ended)
            self.last_line_count = len(lines)
            for line in (line for line in lines if not _FALSE_ALARM.search(line[:400])):
                # This package's own lines stay visible. All other output goes into a collapsed log group for the
                # current phase.
                self._enter_group(None if line.startswith("[rayxla] ") else self._phase(info))
                # A triggerer has not rendered the task's arguments, so its own masker does not know these secrets.
                shown = hide_values(line, info.secrets)
                self.job.log.info("%s", shown.replace("::group::", ": :group::").replace("::endgroup::", ""))
            if lines:
                self.notes.set(CURSOR_KEY, {info.job_id: to_json(self._cursor)})
        except Exception as error:
            self._prepare_next_request(error)
            self._warn_throttled("logs", f"Could not fetch the job's output: {error}")

    def _enter_group(self, phase: str | None) -> None:
        if phase != self._group:
            if self._group is not None:
                self.job.log.info("::endgroup::")
            if phase is not None:
                self.job.log.info("%s", f"::group::Job output: {phase}")
            self._group = phase

    def _log_info(self, text: str) -> None:
        self._enter_group(None)
        self.job.log.info("%s", text)

    def _warn_throttled(self, topic: str, text: str) -> None:
        if self._is_due(topic, _NOTICE_SECONDS):
            self._enter_group(None)
            self.job.log.warning("%s", f"[rayxla] {text}")

    def _is_due(self, what: str, every: float) -> bool:
        now = self.clock.monotonic()
        due = what not in self._done_at or now - self._done_at[what] >= every
        if due:
            self._done_at[what] = now
        return due
