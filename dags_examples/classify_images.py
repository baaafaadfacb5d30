"""An image classifier from files in class folders. The cache holds the files; `collate` decodes and augments them."""

from airflow.sdk import DAG

from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator

defaults = {"working_dir": "images", "device": "{{ params.device }}", "deferrable": True}

with DAG("classify_images", params={"device": "xla-cpu"}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source="s3://raw/images/*/*.png",
        format="bytes",
        fit="pictures:find_classes",
        transform="pictures:label",
        splits={"train": 0.8, "val": 0.2},
        split_hash_by="path",
    ).output

    RayXLATrainOperator(
        task_id="train",
        model="classifier:Classifier",
        object_args={"classes": data["state_uri"]},
        dataset=data,
        collate="pictures:decode",
        collate_kwargs={"size": 16},
        global_batch_size=16,
        trainer_kwargs={"max_epochs": 8},
        monitor="val_accuracy",
        metric_mode="max",
    )
