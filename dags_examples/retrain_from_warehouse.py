"""Export each day from a warehouse, and retrain on all days with a vocabulary that grows.

The connection `warehouse` may be of any database that has an Airflow provider.
"""

from airflow.providers.amazon.aws.transfers.sql_to_s3 import SqlToS3Operator
from airflow.sdk import DAG

from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator

DAY = "macros.ds_add(params.today or dag_run.run_after | ds, -1)"

defaults = {"working_dir": "flights", "device": "{{ params.device }}", "deferrable": True}

with DAG("retrain_from_warehouse", schedule="@daily", params={"device": "xla-cpu", "today": ""}, default_args=defaults):
    # One file for each day, so that a rerun replaces it and the cache keeps the others.
    export = SqlToS3Operator(
        task_id="export",
        sql_conn_id="warehouse",
        query=f"SELECT * FROM flights WHERE flight_date = '{{{{ {DAY} }}}}'",
        s3_bucket="raw",
        s3_key=f"warehouse/{{{{ {DAY} }}}}.parquet",
        file_format="parquet",
        replace=True,
    )

    data = RayPreprocessOperator(
        task_id="preprocess",
        source="s3://raw/warehouse/",
        split_time_by="flight_date",
        splits={"train": None, "val": f"{{{{ {DAY} }}}}"},
        fit="features:extend_vocabulary",
        extend_from="delay@production",
        transform="features:encode",
    )

    export >> data

    RayXLATrainOperator(
        task_id="train",
        model="model:DelayModel",
        object_args={"vocabulary": data.output},
        dataset=data.output,
        warm_start="delay@production",
        global_batch_size=256,
        trainer_kwargs={"max_epochs": 2},
        monitor="val_loss",
    )
