"""The link to a task's Ray job."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseOperatorLink


class RayJobLink(BaseOperatorLink):
    """The operator pushes the URL under `xcom_key` when it submits, so the link is there while the job runs."""

    name = "Ray job"

    @property
    def xcom_key(self) -> str:
        return "rayxla_job_url"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_provider_rayxla.execution.task_instance import TaskNotes

        where = {key: getattr(ti_key, key) for key in ("dag_id", "run_id", "task_id", "map_index")}
        return str(TaskNotes(where).get(self.xcom_key) or "")
