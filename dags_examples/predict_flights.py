"""Score the coming flights whenever another model is promoted, or one is rolled back."""

from airflow.sdk import DAG

from airflow_provider_rayxla import RayXLAPredictOperator, model_asset

with DAG("predict_flights", schedule=[model_asset("delay", "production")], params={"device": "xla-cpu"}):
    # No working_dir: the checkpoint brings its own code, transform and vocabulary.
    RayXLAPredictOperator(
        task_id="predict",
        checkpoint="delay@production",
        source="s3://raw/upcoming/",
        keep_columns=["carrier", "flight", "time_hour"],
        output_prefix="s3://mlops/predictions/delay",
        device="{{ params.device }}",
        deferrable=True,
    )
