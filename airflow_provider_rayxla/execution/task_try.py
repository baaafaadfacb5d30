"""One try of a task that runs a Ray job: the same steps for every operator, blocking or deferred."""

from collections.abc import Callable
from dataclasses import replace
from threading import Event, Thread
from typing import Any

from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_provider_rayxla.execution.decision import Action, Decision, Earlier, Found, decide
from airflow_provider_rayxla.execution.job import OUTAGE_SECONDS, Job
from airflow_provider_rayxla.execution.task_instance import (
    TaskNotes,
    describe_task,
    end_tracking,
    open_job,
    stop_if_abandoned,
)
from airflow_provider_rayxla.execution.watcher import CURSOR_KEY, Watcher
from airflow_provider_rayxla.execution.xcom import URL_KEY
from airflow_provider_rayxla.jobs.logs import Log
from airflow_provider_rayxla.jobs.packaging.environment import Submission
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import JobStoppedError, RayXLAError
from airflow_provider_rayxla.protocol.task import Outcome, Record, Watch
from airflow_provider_rayxla.protocol.tracking import FAILED, KILLED

_RECORD_KEY = "rayxla_job"
_KILL_SECONDS = 30
_BRIEF_SECONDS = 15


class TaskTry:
    def __init__(self, context: Any, log: Log) -> None:
        self.context, self.log = context, log
        self.task = describe_task(context)
        self.notes = TaskNotes(self.task)
        max_tries = context["ti"].max_tries
        self.record = from_json(Record, context["task_state_store"].get(_RECORD_KEY) or {"max_tries": max_tries})
        # A Clear raises max_tries; an automatic retry leaves it alone.
        self.cleared = self.record.max_tries != max_tries
        if self.record.pinned_at != max_tries:
            self.record.pins, self.record.pinned_at = {}, max_tries
        self.decision = decide(None)
        self.earlier: Job | None = None
        self._current: tuple[Watch, Job] | None = None
        if watch := self.record.watch:
            self.earlier = open_job(watch, log)
            self._current = watch, self.earlier
        self._abandoned = Event()
        self._killers: list[Thread] = []

    def save(self) -> None:
        self.context["task_state_store"].set(_RECORD_KEY, to_json(self.record))

    def earlier_error(self) -> RayXLAError | None:
        return self.earlier.files.error() if self.earlier and self.earlier.files and not self.record.returned else None

    def settle_earlier(self, fingerprint: str, *, result_usable: bool = True) -> Decision:
        """Decide what to do about an earlier try's job. If this try will not use that job, stop it before returning."""
        if self.earlier is None:
            return self.decision
        found = self.earlier.find()
        if found is Found.RUNNING and self.record.stopping:
            found = Found.STOPPING
        same = fingerprint == self.record.fingerprint and (result_usable or found is not Found.SUCCEEDED)
        self.decision = decide(Earlier(found, same, self.cleared, self.record.returned))
        self.log.info("[rayxla] Job %s of an earlier try: %s.", self.earlier.job_id, self.decision.reason)
        if self.decision.stop_first:
            files = self.earlier.files
            self.stop_earlier(self.decision.reason, insist=not (files and (files.result() or files.error())))
        return self.decision

    def stop_earlier(self, reason: str, *, insist: bool) -> None:
        """Stop the job of an earlier try.

        Without `insist`, a stop that the cluster does not confirm is only a warning. That is safe if the job has
        already reported its end, or if no new job will be submitted.
        """
        try:
            if self.earlier is not None:
                self.earlier.stop(reason, OUTAGE_SECONDS if insist else _BRIEF_SECONDS)
        except RayXLAError as error:
            if insist:
                raise
            self.log.warning("[rayxla] The cluster did not confirm that the earlier job is gone: %s", error)

    def start(
        self,
        watch: Watch,
        fingerprint: str,
        memo: Json,
        prepare: Callable[[Watch], Submission],
        announce: Callable[[Watch], None],
    ) -> tuple[Watch, Job]:
        """Carry out the decision. `watch` describes the job that this try would submit.

        `announce` is told of the job that the try goes on with, before that is submitted.
        """
        submitting = self.decision.action is Action.SUBMIT
        if not submitting and (first := self.record.watch):
            watch = replace(watch, job_id=first.job_id, submitted_at=first.submitted_at, forwarded=first.forwarded)
            watch = replace(watch, run_uri=self.record.memo.get("run_uri"))
        elif self._current and self._current[0].run_uri != watch.run_uri:
            self.end_tracking(KILLED)
        job = open_job(watch, self.log)
        submission = prepare(watch) if submitting else None
        if submission:
            self.record.returned = self.record.stopping = False
            self.record.memo = memo
        # Save the record before submitting. If this try dies in between, it leaves a recorded id with no job, which is
        # harmless. The other order could leave a job that no try knows of.
        self.record.watch, self.record.fingerprint = watch, fingerprint
        # Record a Clear as handled only here. If this try ends any earlier, the next one must still see the Clear.
        self.record.max_tries = self.context["ti"].max_tries
        self.save()
        self._current = watch, job
        url = job.client.dashboard.job_url(job.job_id)
        self.notes.set(URL_KEY, url)
        self.notes.set("job_id", job.job_id)
        # Airflow logs an error for a key that is read before it exists.
        self.notes.set(CURSOR_KEY, {})
        announce(watch)
        if submission:
            job.submit(submission.request, submission.archives)
            self.log.info("[rayxla] Submitted job %s: %s", job.job_id, url)
        elif self.decision.action is Action.ATTACH:
            self.log.info("[rayxla] Attached to job %s: %s", job.job_id, url)
        else:
            Watcher(watch, job, self.notes).show_progress()
        self._end_if_abandoned()
        return watch, job

    def reopen(self, watch: Watch) -> Job:
        """The job that a trigger watched. It is opened from `watch` if the record expired during a long deferral."""
        return self.earlier or open_job(watch, self.log)

    def wait(self, watch: Watch, job: Job) -> Outcome:
        watcher = Watcher(watch, job, self.notes)
        while (outcome := watcher.poll()) is None:
            self._abandoned.wait(watcher.delay())
            self._end_if_abandoned()
        self._end_if_abandoned()
        return outcome

    def mark_returned(self) -> None:
        self.record.returned, self.record.max_tries = True, self.context["ti"].max_tries
        self.save()

    def end_tracking(self, status: str = FAILED) -> None:
        if self._current:
            end_tracking(*self._current, status)

    def on_timeout(self, error: AirflowTaskTimeout) -> None:
        """Stop the job, because Airflow's `execution_timeout` fired in this process."""
        if self._current:
            self.record.stopping = True
            self.save()
            try:
                self._current[1].stop("the task ran past its execution_timeout", _KILL_SECONDS)
            except RayXLAError as unconfirmed:
                error.add_note(f"The job's stop is not confirmed: {unconfirmed}")
            self.end_tracking()
            self._current = None

    def on_kill(self) -> None:
        # This runs in a signal handler, which may have interrupted a request to Airflow. Stopping the job needs the
        # lock that this request holds, so it is done in another thread.
        self._killers.append(Thread(target=self._stop_if_abandoned))
        self._killers[-1].start()

    def _stop_if_abandoned(self) -> None:
        try:
            if self._current and stop_if_abandoned(*self._current, _KILL_SECONDS):
                self._abandoned.set()
        except Exception as error:
            self.log.warning("[rayxla] Could not stop the job, or tell whether to: %s", error)

    def _end_if_abandoned(self) -> None:
        if self._killers and self._current:
            while self._killers:
                self._killers.pop().join()
            # Once more, in case the signal came just before the job was submitted.
            self._stop_if_abandoned()
        if self._abandoned.is_set():
            raise JobStoppedError("The task was cleared or marked, and its job was stopped.")
