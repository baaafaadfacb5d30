"""The link to a task's run or model in MLflow."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_provider_rayxla.execution.xcom import MLFLOW_URL_KEY
from airflow_provider_rayxla.protocol.task import TaskRef


class MlflowLink(BaseOperatorLink):
    name = "MLflow"

    @property
    def xcom_key(self) -> str:
        return MLFLOW_URL_KEY

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_provider_rayxla.execution.task_instance import TaskNotes

        # Airflow logs an error for a key that is read before it exists.
        if not getattr(operator, "mlflow_conn_id", True):
            return ""
        task = TaskRef(ti_key.dag_id, ti_key.run_id, ti_key.task_id, ti_key.map_index)
        return str(TaskNotes(task).get(MLFLOW_URL_KEY) or "")
