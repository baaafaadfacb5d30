"""The driver of a job: it reports to the store, and ends the job at a timeout or when no task watches it."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from airflow_provider_rayxla.cluster.runtime.failures import root_cause
from airflow_provider_rayxla.devices import get_device, versions
from airflow_provider_rayxla.protocol import errors
from airflow_provider_rayxla.protocol.clock import Clock
from airflow_provider_rayxla.protocol.job import JobSpec, Lease
from airflow_provider_rayxla.protocol.progress import WAITING, Progress, slowdown, takes_fields_of
from airflow_provider_rayxla.protocol.secrets import hide_in_text, known_secrets_of_job, refuse_secret_result
from airflow_provider_rayxla.protocol.shape import describe_resources
from airflow_provider_rayxla.store.job_files import JobFiles

_TICK = 0.5
_WRITE_SECONDS = 2.0
_HEARTBEAT_SECONDS = 20.0
_LEASE_SECONDS = 5.0
# While workers are awaited: how often the cluster's resources are counted for the UI, and said in the log.
_COUNT_SECONDS = 5.0
_NOTICE_SECONDS = 60.0
# How long workers for which the cluster has room may take to start, before the job says that it waits for them.
_START_SECONDS = 60.0
_FINAL_WRITE_SECONDS = 600.0
_FAILURE_SECONDS = 120.0
# Ray forwards the workers' output with a small delay, and their last lines would be lost without this.
_LOG_DRAIN_SECONDS = 0.4


def say(text: str) -> None:
    """A line for the task's log that stays in view when the rest of the output is folded."""
    print(f"[rayxla] {text}", flush=True)


class Driver:
    def __init__(
        self, files: JobFiles, spec: JobSpec, clock: Clock = time, end_process: Callable[[int], NoReturn] = os._exit
    ) -> None:
        self._clock, self._end_process = clock, end_process
        self.files, self.spec, self.store = files, spec, files.store
        self.describe_stall: Callable[[], str] = lambda: ""
        self.wind_up: Callable[[], None] = lambda: None
        self.started_at = clock.time()
        self._progress = Progress(job_id=spec.job_id, kind=spec.kind, started_at=self.started_at)
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._ending = threading.Lock()
        self._changed = True
        self._written = self._progress
        # For each store operation that is failing: its latest error, and when that was last logged.
        self._store_errors: dict[str, tuple[str, float]] = {}
        self._wanted: Mapping[str, float] = {}
        # While the cluster has room for the workers, the wait for them is shown under this phase, until this time.
        self._expected_wait = "starting", -math.inf
        self._lease: Lease | None = None
        self._warned_of: set[tuple[str, str]] = set()
        self._phase_at = self._advanced_at = self._leased_at = self._noticed_at = self._counted_at = clock.monotonic()

    def start(self) -> None:
        """Prove that the store can be written before anything costly begins, then keep watch in the background."""
        self._write_progress()
        self._read_lease_and_stop_request()
        # Two threads, so that a store that hangs cannot keep the job alive past its limits.
        for loop in (self._sync_with_store, self._enforce_timeouts):
            threading.Thread(target=loop, daemon=True).start()

    @property
    def phase(self) -> str:
        return self._progress.phase

    @takes_fields_of(Progress)
    def update(self, **fields: Any) -> None:
        with self._lock:
            if fields.get("phase", self.phase) != self.phase:
                self._phase_at = self._advanced_at = self._clock.monotonic()
                fields.setdefault("detail", None)
            self._progress = replace(self._progress, **fields)
            self._changed = True

    def advanced(self) -> None:
        """Note that the job has made progress, which restarts `stall_timeout`."""
        self._advanced_at = self._clock.monotonic()

    def wait_for(self, resources: Mapping[str, float], called: str = "starting", *, held: bool = False) -> None:
        """Enter the phase that `startup_timeout` limits. Any other phase ends it.

        While the cluster has room, the phase is shown as `called`. With `held`, the job may hold the resources
        already, so the cluster's total counts and not only what is free.
        """
        now = self._clock.monotonic()
        self._wanted, self._counted_at, self._noticed_at = resources, now, now - _NOTICE_SECONDS / 2
        text, total, free = self._count()
        has_room = all((total if held else free).get(name, 0) >= amount for name, amount in resources.items())
        self._expected_wait = called, now + _START_SECONDS if has_room else -math.inf
        self.update(phase=WAITING, detail=text)
        self.warn_if_untested(versions.installed(versions.TESTED))

    def _count(self) -> tuple[str, Mapping[str, float], Mapping[str, float]]:
        """A sentence on what the job needs and the cluster has, then the cluster's total and free resources."""
        text = f"The job asks for {describe_resources(self._wanted)}"
        with suppress(Exception):
            import ray

            total, free = ray.cluster_resources(), ray.available_resources()
            text += f"; the cluster has {describe_resources(total)}, of which free: {describe_resources(free)}"
            if lacking := {name: n - total.get(name, 0) for name, n in self._wanted.items() if n > total.get(name, 0)}:
                text += f". Missing: {describe_resources(lacking)}"
            return f"{text}.", total, free
        return f"{text}.", {}, {}

    @property
    def _shown(self) -> Progress:
        progress, (called, until) = self._progress, self._expected_wait
        calm = progress.phase == WAITING and self._clock.monotonic() < until
        return replace(progress, phase=called, detail=None) if calm else progress

    def warn_if_untested(self, installed: versions.Versions) -> None:
        """In a job that runs a model, warn once of each untested version, however many nodes have it."""
        with self._lock:
            device = self._progress.device
            found = versions.untested(get_device(device), installed) if device else {}
            new = {name: version for name, version in found.items() if (name, version) not in self._warned_of}
            self._warned_of.update(new.items())
        if new:
            say(f"WARNING: {versions.describe_untested(new)}")

    def succeed(self, value: object) -> NoReturn:
        public = " ".join([self.store.root, self.spec.job_id])
        try:
            refuse_secret_result(value, known_secrets_of_job(os.environ), public)
        except errors.ConfigurationError as error:
            self.fail(error)
        self._end("done", lambda: self.files.write_result(value), 0)

    def fail(self, cause: BaseException) -> NoReturn:
        error = root_cause(cause)

        def report() -> None:
            self.files.write_error(error)
            say(f"The job failed with {type(error).__name__}.")

        self._end("failed", report, 1, unreported=error)

    def _end(self, phase: str, report: Callable[[], None], code: int, unreported: object = "") -> NoReturn:
        # The lock is never released: the first thread here ends the process, and Ray then ends the job's actors.
        self._ending.acquire()
        if code:
            threading.Thread(target=self._end_regardless, daemon=True).start()
            with suppress(Exception):
                self.wind_up()
        last = self._shown
        failed_in, detail = (last.phase, last.detail) if code else (None, None)
        self.update(phase=phase, ended_at=self._clock.time(), failed_in=failed_in, detail=detail)
        # If the store is down, a result is retried for a while. A failure is not, so that the workers are freed.
        deadline = self._clock.monotonic() + (0 if code else _FINAL_WRITE_SECONDS)
        while True:
            try:
                self._write_progress()
                report()
                break
            except Exception as error:
                if self._clock.monotonic() > deadline or not isinstance(error, errors.StoreError):
                    say(f"The job cannot write its outcome: {error}\n{unreported}")
                    code = 1
                    break
                self._clock.sleep(1)
        self._clock.sleep(_LOG_DRAIN_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
        self._end_process(code)

    def _end_regardless(self) -> None:
        self._clock.sleep(_FAILURE_SECONDS)
        self._end_process(1)

    def _write_progress(self) -> None:
        # One write at a time, so that an older state never lands after a newer one.
        with self._writing:
            with self._lock:
                now, still = self._clock.time(), self._clock.monotonic() - self._advanced_at
                progress, self._changed = replace(self._shown, updated_at=now, advanced_at=now - still), False
            self.files.write_progress(progress)
            self._written = progress

    def _read_lease_and_stop_request(self) -> None:
        if reason := self.files.stop_reason():
            self.fail(errors.JobStoppedError(f"Job {self.spec.job_id} was stopped: {reason}."))
        lease = self.files.lease()
        if lease and lease != self._lease:
            self._lease, self._leased_at = lease, self._clock.monotonic()

    def _sync_with_store(self) -> None:
        written = read = self._clock.monotonic()
        while True:
            now = self._clock.monotonic()
            if now - read >= min(_LEASE_SECONDS, self.spec.orphan_timeout / 8):
                read = now
                self._try("read its lease", self._read_lease_and_stop_request)
            if now - written >= self._pause_between_reports():
                written = now
                self._try("write its progress", self._write_progress)
            self._clock.sleep(_TICK)

    def _pause_between_reports(self) -> float:
        if self._shown.headline != self._written.headline:
            return _WRITE_SECONDS
        return _WRITE_SECONDS * slowdown(self._clock.time() - self.started_at) if self._changed else _HEARTBEAT_SECONDS

    def _try(self, what: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            now, (_, said_at) = self._clock.monotonic(), self._store_errors.get(what, ("", -math.inf))
            text = hide_in_text(f"The job cannot {what}: {error}").rstrip(".")
            if now - said_at >= _NOTICE_SECONDS:
                said_at = now
                say(f"WARNING: {text}. The job continues.")
            self._store_errors[what] = text, said_at
        else:
            if self._store_errors.pop(what, None):
                say(f"The job can {what} again.")

    def _enforce_timeouts(self) -> None:
        while True:
            self._clock.sleep(_TICK)
            if error := self._overdue(self._clock.monotonic()):
                self.fail(error)

    def _overdue(self, now: float) -> errors.RayXLAError | None:
        spec, phase = self.spec, self.phase
        if self._lease and self._lease.deadline and self._clock.time() > self._lease.deadline:
            return errors.DeadlineError(f"Job {spec.job_id} ended itself at the task's execution_timeout.")
        if now - self._leased_at > spec.orphan_timeout:
            causes = "".join(f" {text}." for text, _ in list(self._store_errors.values()))
            return errors.OrphanedError(
                f"Job {spec.job_id} ended itself, unwatched for {spec.orphan_timeout:g} s (orphan_timeout).{causes}"
            )
        if phase == WAITING:
            return self._while_waiting(now)
        if spec.stall_timeout and now - self._advanced_at > spec.stall_timeout:
            message = f"No progress for {spec.stall_timeout:g} s (stall_timeout) while {phase}. {self.describe_stall()}"
            return errors.StallError(message.strip())
        return None

    def _while_waiting(self, now: float) -> errors.RayXLAError | None:
        timed_out = now - self._phase_at > self.spec.startup_timeout
        if not timed_out and now - self._counted_at < _COUNT_SECONDS:
            return None
        self._counted_at, text = now, self._count()[0]
        with self._lock:
            if self.phase == WAITING and self._progress.detail != text:
                self._progress, self._changed = replace(self._progress, detail=text), True
        if timed_out:
            self._expected_wait = WAITING, now
            return errors.StartupTimeoutError(
                f"No workers after {self.spec.startup_timeout:g} s (startup_timeout). {text}"
            )
        if now - self._noticed_at >= _NOTICE_SECONDS and self._shown.phase == WAITING:
            self._noticed_at = now
            say(f"Waiting for resources. {text}")
        return None
