"""Predict every day, and retrain only when the coming flights no longer look like those that the model knows."""

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, task

from airflow_provider_rayxla import CheckDataOperator, RayXLAPredictOperator

with DAG("retrain_on_drift", schedule="@daily", params={"device": "xla-cpu"}):
    predicted = RayXLAPredictOperator(
        task_id="predict",
        checkpoint="delay@production",
        source="s3://raw/upcoming/",
        device="{{ params.device }}",
        deferrable=True,
    ).output

    # The inputs are compared with the model's training data, and inputs and outputs with its earlier predictions.
    checked = CheckDataOperator(task_id="check", data=predicted, on_anomaly="warn").output

    @task.short_circuit
    def has_drifted(result):
        return bool(result["anomalies"])

    has_drifted(checked) >> TriggerDagRunOperator(
        task_id="retrain", trigger_dag_id="retrain_flights", conf={"device": "{{ params.device }}"}
    )
