"""The link to a task's Ray job."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_provider_rayxla.execution.xcom import URL_KEY
from airflow_provider_rayxla.protocol.task import TaskRef


class RayJobLink(BaseOperatorLink):
    """The operator pushes the URL under `xcom_key` when it submits, so the link is there while the job runs."""

    name = "Ray job"

    @property
    def xcom_key(self) -> str:
        return URL_KEY

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_provider_rayxla.execution.task_instance import TaskNotes

        task = TaskRef(ti_key.dag_id, ti_key.run_id, ti_key.task_id, ti_key.map_index)
        return str(TaskNotes(task).get(URL_KEY) or "")
