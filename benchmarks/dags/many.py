"""Task instances for the triggers to belong to. No scheduler runs them."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

with DAG("many"):
    for index in range(10):
        EmptyOperator(task_id=f"t{index}")
