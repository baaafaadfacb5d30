"""Try several models side by side, by dynamic task mapping, and promote the best."""

from airflow.sdk import DAG

from airflow_provider_rayxla import PromoteCheckpointOperator, RayPreprocessOperator, RayXLATrainOperator

defaults = {"working_dir": "flights", "device": "{{ params.device }}", "deferrable": True}

with DAG("sweep", params={"device": "xla-cpu"}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source="s3://raw/flights/2013-01.csv",
        fit="features:fit_vocabulary",
        transform="features:encode",
        # What is known before departure. A prediction needs no other column.
        feature_columns=["year", "month", "day", "hour", "carrier", "origin", "dest"],
        splits={"train": 0.8, "val": 0.2},
    ).output

    runs = RayXLATrainOperator.partial(
        task_id="train",
        model="model:DelayModel",
        object_args={"vocabulary": data["state_uri"]},
        dataset=data,
        global_batch_size=512,
        trainer_kwargs={"max_epochs": 2},
    ).expand(model_kwargs=[{"lr": 1e-4}, {"lr": 1e-2}])

    PromoteCheckpointOperator(
        task_id="promote",
        candidate=runs.output,
        model_name="delay",
        alias="staging",
        metric="val_auc",
        metric_mode="max",
    )
