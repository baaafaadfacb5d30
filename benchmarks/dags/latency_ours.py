from airflow.sdk import DAG

from airflow_provider_rayxla import RayJobOperator

with DAG("latency_ours"):
    RayJobOperator(task_id="job", entrypoint="{{ dag_run.conf.command }}", deferrable=True)
