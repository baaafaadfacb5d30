"""Retrains the project in lightning_cli/. Try it with: rayxla run retrain_with_script.py --source prices.csv"""

from airflow.sdk import DAG

from airflow_provider_rayxla import (
    PromoteCheckpointOperator,
    RayPreprocessOperator,
    RayXLAEvaluateOperator,
    RayXLATrainOperator,
)

with DAG("retrain_with_script", schedule="@weekly", default_args={"store": "s3://mlops/store", "device": "tpu"}):
    prices = RayPreprocessOperator(
        task_id="prepare", source="s3://raw/prices/", splits={"train": 0.6, "val": 0.2, "test": 0.2}
    )
    train = RayXLATrainOperator(
        task_id="train",
        working_dir="lightning_cli",
        script=["train.py", "fit", "--config", "config.yaml", "--data.folder", "{dataset}"],
        dataset=prices.output,
    )
    scores = RayXLAEvaluateOperator(
        task_id="evaluate", checkpoint=train.output, baseline="prices@production", dataset=prices.output
    )
    PromoteCheckpointOperator(task_id="promote", model_name="prices", candidate=scores.output, metric="test_loss")
