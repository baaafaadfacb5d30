"""Retrain a flight delay model every day, and promote it if it surely beats the champion on held-out flights."""

from airflow.sdk import DAG

from airflow_provider_rayxla import (
    CheckDataOperator,
    PromoteCheckpointOperator,
    RayPreprocessOperator,
    RayXLAEvaluateOperator,
    RayXLATrainOperator,
)

CHAMPION = "delay@production"
defaults = {"working_dir": "flights", "device": "{{ params.device }}", "deferrable": True}

with DAG("retrain_flights", schedule="@daily", params={"device": "xla-cpu"}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source="s3://raw/flights/*.csv",
        fit="features:fit_vocabulary",
        # A warm start needs the champion's vocabulary. `fit` runs only while there is no champion.
        state_from=CHAMPION,
        transform="features:encode",
        # What is known before departure. A prediction needs no other column.
        feature_columns=["year", "month", "day", "hour", "carrier", "origin", "dest"],
        splits={"train": 0.8, "val": 0.1, "test": 0.1},
    ).output

    trained = RayXLATrainOperator(
        task_id="train",
        model="model:DelayModel",
        model_kwargs={"hidden": 64, "lr": 0.01},
        object_args={"vocabulary": data["state_uri"]},
        warm_start=CHAMPION,
        dataset=data,
        num_workers=2,
        global_batch_size=4096,
        trainer_kwargs={"max_epochs": 2},
        monitor="val_auc",
        metric_mode="max",
    ).output

    # Training waits until each file that the champion has not seen has been compared with those that it has.
    CheckDataOperator(task_id="check", data=data, reference=CHAMPION) >> trained

    scores = RayXLAEvaluateOperator(
        task_id="score", checkpoint=trained["checkpoint_uri"], baseline=CHAMPION, dataset=data, slice_by="origin"
    ).output

    PromoteCheckpointOperator(
        task_id="promote",
        candidate=scores,
        model_name="delay",
        metric="test_auc",
        metric_mode="max",
        threshold=0.65,
        # No airport may clearly lose more than this.
        guards={"test_auc": 0.01},
    )
