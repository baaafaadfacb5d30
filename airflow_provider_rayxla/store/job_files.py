"""The files through which a task and its job talk."""

from __future__ import annotations

import time
from dataclasses import asdict

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import RayXLAError, StoreError
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.store.root import Store


class JobFiles:
    """`jobs/<job id>/`. The task writes spec, lease and stop; the job writes progress, then result or error."""

    def __init__(self, store: Store, job_id: str) -> None:
        self.store = store
        self.job_id = job_id

    def _write(self, kind: str, body: Json) -> None:
        self.store.write(self.store.uri("jobs", self.job_id, f"{kind}.json"), kind, body)

    def _read(self, kind: str) -> Json | None:
        return self.store.read(self.store.uri("jobs", self.job_id, f"{kind}.json"), kind)

    def write_spec(self, spec: JobSpec) -> None:
        self._write("spec", asdict(spec))

    def spec(self) -> JobSpec:
        body = self._read("spec")
        if body is None:
            raise StoreError(
                f"The store {self.store.root} has no spec for job {self.job_id}. "
                "Airflow and the cluster must see the same store: check the endpoint, or the mount."
            )
        return JobSpec(**body)

    def renew_lease(self, deadline: float | None) -> None:
        """Say that a task still watches. The job looks for a change, so the two clocks need not agree."""
        self._write("lease", {"renewed_at": time.time(), "deadline": deadline})

    def lease(self) -> Json | None:
        return self._read("lease")

    def request_stop(self, reason: str) -> None:
        """Tell the job to end. Unlike Ray's stop, this reaches a job that is yet to start or lost its head."""
        self._write("stop", {"reason": reason})

    def stop_reason(self) -> str | None:
        body = self._read("stop")
        return body["reason"] if body else None

    def write_progress(self, progress: Json) -> None:
        self._write("progress", progress)

    def progress(self) -> Json | None:
        return self._read("progress")

    def write_result(self, value: object) -> None:
        self._write("result", {"value": value})

    def result(self) -> Json | None:
        """`{"value": ...}` once the job has succeeded. The value itself may be null."""
        return self._read("result")

    def write_error(self, error: RayXLAError) -> None:
        self._write("error", error.to_json())

    def error(self) -> RayXLAError | None:
        body = self._read("error")
        return RayXLAError.from_json(body) if body else None
