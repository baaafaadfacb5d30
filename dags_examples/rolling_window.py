"""Train on the last week of daily partitions, and validate on the latest complete day.

Each day one file is new. Yesterday's validation file moves to training, and is reused from the cache.
"""

from airflow.sdk import DAG

from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator


def partition(days_ago):
    return f"s3://raw/daily/date={{{{ macros.ds_add(params.today or dag_run.run_after | ds, -{days_ago}) }}}}/"


defaults = {"working_dir": "flights", "device": "{{ params.device }}", "deferrable": True}

with DAG("rolling_window", schedule="@daily", params={"device": "xla-cpu", "today": ""}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source={"train": [partition(days) for days in range(8, 1, -1)], "val": partition(1)},
        # A day without data is no reason to stop.
        missing_ok=True,
        # Hashing needs no fitted vocabulary, which would change with the window and outdate the cache.
        transform="features:hash_categories",
    ).output

    RayXLATrainOperator(
        task_id="train",
        model="model:hashed_delay_model",
        dataset=data,
        global_batch_size=256,
        trainer_kwargs={"max_epochs": 2},
        monitor="val_loss",
        skip_if_unchanged=True,
    )
