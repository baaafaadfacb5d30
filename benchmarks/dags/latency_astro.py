from airflow.sdk import DAG
from ray_provider.operators import SubmitRayJob

with DAG("latency_astro"):
    SubmitRayJob(task_id="job", conn_id="astro", entrypoint="{{ dag_run.conf.command }}", runtime_env={})
