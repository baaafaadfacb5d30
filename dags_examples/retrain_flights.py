"""Retrain a flight delay model every day, and score it on held-out flights."""

from airflow.sdk import DAG, task

from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator, open_checkpoint, open_dataset

defaults = {"working_dir": "flights", "device": "{{ params.device }}", "deferrable": True}

with DAG("retrain_flights", schedule="@daily", params={"device": "xla-cpu"}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source="s3://raw/flights/*.csv",
        fit="features:fit_vocabulary",
        transform="features:encode",
        splits={"train": 0.8, "val": 0.1, "test": 0.1},
    ).output

    trained = RayXLATrainOperator(
        task_id="train",
        model="model:DelayModel",
        model_kwargs={"hidden": 64},
        object_args={"vocabulary": data["state_uri"]},
        dataset=data,
        num_workers=2,
        global_batch_size=1024,
        trainer_kwargs={"max_epochs": 2},
        monitor="val_auc",
        metric_mode="max",
    ).output

    @task
    def score(checkpoint_uri: str, dataset_uri: str) -> dict:
        import torch
        from torchmetrics.functional.classification import binary_auroc

        model = open_checkpoint(checkpoint_uri, aws_conn_id="aws_default").load_model()
        rows = open_dataset(dataset_uri, aws_conn_id="aws_default").to_arrow("test")
        with torch.no_grad():
            chances = model(torch.tensor(rows["codes"].to_pylist())).sigmoid()
        auc = binary_auroc(chances, torch.tensor(rows["late"].to_pylist()).long())
        return {"metrics": {"test_auc": auc.item()}, "rows": len(rows), "checkpoint_uri": checkpoint_uri}

    score(trained["checkpoint_uri"], data["dataset_uri"])
