"""The files through which a task and its job talk."""

import os
import time
from typing import TypeVar

from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import RayXLAError, StoreError
from airflow_provider_rayxla.protocol.job import JobResult, JobSpec, Lease
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.secrets import hide_in_message, hide_in_text, secrets_of_job
from airflow_provider_rayxla.store.root import Store

T = TypeVar("T")


class JobFiles:
    """`jobs/<job id>/`. The task writes spec, lease and stop; the job writes progress, then result or error."""

    def __init__(self, store: Store, job_id: str) -> None:
        self.store = store
        self.job_id = job_id
        self._last_progress: tuple[bytes, Progress | None] = b"", None

    def _write(self, kind: str, body: Json) -> None:
        self.store.write(self.store.uri("jobs", self.job_id, f"{kind}.json"), kind, body)

    def _read(self, kind: str) -> Json | None:
        return self.store.read(self.store.uri("jobs", self.job_id, f"{kind}.json"), kind)

    def _message(self, kind: str, message_type: type[T]) -> T | None:
        body = self._read(kind)
        return None if body is None else from_json(message_type, body)

    def write_spec(self, spec: JobSpec) -> None:
        self._write("spec", to_json(spec))

    def spec(self) -> JobSpec:
        if spec := self._message("spec", JobSpec):
            return spec
        raise StoreError(
            f"The store {self.store.root} has no spec for job {self.job_id}. "
            "Airflow and the cluster must see the same store: check the endpoint, or the mount."
        )

    def renew_lease(self, deadline: float | None) -> None:
        self._write("lease", to_json(Lease(time.time(), deadline)))

    def lease(self) -> Lease | None:
        return self._message("lease", Lease)

    def request_stop(self, reason: str) -> None:
        """Tell the job to end.

        Unlike Ray's stop, this also reaches a job that has not started or has lost its head node.
        """
        self._write("stop", {"reason": hide_in_text(reason)})

    def stop_reason(self) -> str | None:
        body = self._read("stop")
        return body["reason"] if body else None

    def write_progress(self, progress: Progress) -> None:
        self._write("progress", hide_in_message(to_json(progress), secrets_of_job(os.environ)))

    def progress(self) -> Progress | None:
        """The job's latest report.

        A triggerer polls this for hundreds of jobs, and each full garbage collection blocks all its triggers. So a
        report is parsed only when it has changed, and its points are kept as tuples, which the collector stops
        tracking.
        """
        uri = self.store.uri("jobs", self.job_id, "progress.json")
        try:
            data = self.store.storage.read(uri)
        except FileNotFoundError:
            return None
        if data != self._last_progress[0] or not data:
            body = self.store.decode(data, uri, "progress")
            if curves := body.get("curves"):
                body["curves"] = {name: tuple(map(tuple, points)) for name, points in curves.items()}
            self._last_progress = data, from_json(Progress, body)
        return self._last_progress[1]

    def write_result(self, value: object) -> None:
        self._write("result", to_json(JobResult(value)))

    def result(self) -> JobResult | None:
        return self._message("result", JobResult)

    def write_error(self, error: RayXLAError) -> None:
        """Write the error with its secrets hidden. The errors of HTTP clients and installers often quote some."""
        body = error.to_json()
        self._write("error", body | {key: hide_in_text(body[key]) for key in ("message", "traceback") if body[key]})

    def error(self) -> RayXLAError | None:
        body = self._read("error")
        return RayXLAError.from_json(body) if body else None
