"""Each week, remove what has not been used for a month. Promoted models and running jobs are never touched."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_rayxla import PruneStoreOperator

with DAG("prune_store", schedule="@weekly", params={"list_only": False}):
    PruneStoreOperator(task_id="prune", older_than=timedelta(days=30), list_only="{{ params.list_only }}")
