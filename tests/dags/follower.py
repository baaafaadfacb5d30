"""Runs whenever the model `followed` changes."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_provider_rayxla import model_asset

with DAG("follower", schedule=[model_asset("followed")], is_paused_upon_creation=True):
    EmptyOperator(task_id="task")
