"""Move the model in staging to production, after a person has seen both scores and approved."""

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG

from airflow_provider_rayxla import PromoteCheckpointOperator, RayPreprocessOperator, RayXLAEvaluateOperator

with DAG("approve_promotion", params={"device": "xla-cpu"}, default_args={"device": "{{ params.device }}"}):
    # Raw rows are enough: each model prepares them with its own transform and vocabulary.
    data = RayPreprocessOperator(task_id="preprocess", source={"test": "s3://raw/flights/2013-02.csv"}).output
    new = RayXLAEvaluateOperator(task_id="staging", checkpoint="delay@staging", dataset=data)
    old = RayXLAEvaluateOperator(task_id="production", checkpoint="delay@production", dataset=data, missing_ok=True)

    approval = ApprovalOperator(
        task_id="approve",
        subject="Promote the delay model to production?",
        body="Staging: {{ ti.xcom_pull('staging', key='metrics') }}\n\n"
        "Production: {{ ti.xcom_pull('production', key='metrics') }}",
    )
    promote = PromoteCheckpointOperator(
        task_id="promote",
        candidate=new.output,
        baseline=old.output,
        model_name="delay",
        metric="test_auc",
        metric_mode="max",
        release_hold=True,
    )
    [new, old] >> approval >> promote
