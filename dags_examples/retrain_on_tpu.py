"""Retrain on a TPU slice that exists only while it trains, in a KubeRay cluster that exists only for the run."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_rayxla import (
    PromoteCheckpointOperator,
    RayClusterCreateOperator,
    RayClusterDeleteOperator,
    RayPreprocessOperator,
    RayXLAEvaluateOperator,
    RayXLATrainOperator,
)

with DAG("retrain_on_tpu", schedule="@daily", default_args={"working_dir": "flights", "deferrable": True}):
    cluster = RayClusterCreateOperator(
        task_id="create_cluster", manifest="tpu_cluster.yaml", namespace="ml", max_lifetime=timedelta(hours=6)
    ).output

    # This runs on the head. The slice starts when the training asks for it.
    data = RayPreprocessOperator(
        task_id="preprocess",
        ray_cluster=cluster,
        source="s3://raw/flights/*.csv",
        fit="features:fit_vocabulary",
        transform="features:encode",
        splits={"train": 0.8, "val": 0.1, "test": 0.1},
    ).output

    trained = RayXLATrainOperator(
        task_id="train",
        ray_cluster=cluster,
        model="model:DelayModel",
        model_kwargs={"hidden": 64, "lr": 0.01},
        object_args={"vocabulary": data["state_uri"]},
        dataset=data,
        device="tpu",
        num_workers=4,
        scaling_kwargs={"accelerator_type": "TPU-V6E", "topology": "4x4"},
        global_batch_size=4096,
        trainer_kwargs={"max_epochs": 2},
        monitor="val_auc",
        metric_mode="max",
    ).output

    # Both models are scored on today's rows, on the head, so the slice is not kept for it.
    on_head = {"ray_cluster": cluster, "dataset": data, "device": "cpu"}
    scores = RayXLAEvaluateOperator(task_id="score", checkpoint=trained, baseline="delay_tpu@production", **on_head)

    PromoteCheckpointOperator(task_id="promote", candidate=scores.output, model_name="delay_tpu", metric="test_auc")

    # It follows the tasks above that use the cluster, and does not wait for the promotion.
    RayClusterDeleteOperator(task_id="delete_cluster", ray_cluster=cluster, retries=3)
