"""Move the model in staging to production, after a person has seen both scores and approved."""

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG

from airflow_provider_rayxla import PromoteCheckpointOperator, RayPreprocessOperator, RayXLAEvaluateOperator

with DAG("approve_promotion", params={"device": "xla-cpu"}, default_args={"device": "{{ params.device }}"}):
    # Raw rows are enough: each model prepares them with its own transform and vocabulary.
    data = RayPreprocessOperator(task_id="preprocess", source={"test": "s3://raw/flights/2013-02.csv"}).output
    scores = RayXLAEvaluateOperator(
        task_id="score", checkpoint="delay@staging", baseline="delay@production", dataset=data
    )

    approval = ApprovalOperator(
        task_id="approve",
        subject="Promote the delay model to production?",
        body="Staging: {{ ti.xcom_pull('score', key='metrics') }}\n\n"
        "Production: {{ ti.xcom_pull('score', key='baseline_metrics') }}\n\n"
        "95% intervals of the differences: {{ ti.xcom_pull('score', key='difference_intervals') }}",
    )
    promote = PromoteCheckpointOperator(
        task_id="promote",
        candidate=scores.output,
        model_name="delay",
        metric="test_auc",
        metric_mode="max",
        release_hold=True,
    )
    scores >> approval >> promote
