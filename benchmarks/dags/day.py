"""A day's work with the operators, and with hand-written jobs that Airflow submits and waits for."""

import json
import os

from airflow.sdk import DAG, chain

from airflow_provider_rayxla import (
    CheckDataOperator,
    PromoteCheckpointOperator,
    RayJobOperator,
    RayPreprocessOperator,
    RayXLAEvaluateOperator,
    RayXLAPredictOperator,
    RayXLATrainOperator,
)

SOURCE, NEW_ROWS, CHAMPION, BATCH = "s3://raw/day/known", "s3://raw/day/new.parquet", "day@production", 8192

defaults = {"working_dir": "../code", "device": "xla-cpu"}
with DAG("day_ours", default_args=defaults, render_template_as_native_obj=True):
    data = RayPreprocessOperator(
        task_id="data",
        source=SOURCE,
        transform="transforms:featurize",
        splits={"train": 0.9, "test": 0.1},
        split_hash_by="id",
    ).output
    trained = RayXLATrainOperator(
        task_id="train",
        model="models:Regression",
        dataset=data,
        global_batch_size=BATCH,
        num_workers=2,
        trainer_kwargs={"max_epochs": "{{ dag_run.conf.epochs }}", "max_steps": "{{ dag_run.conf.steps }}"},
    ).output
    CheckDataOperator(task_id="check", data=data, reference=CHAMPION) >> trained
    scores = RayXLAEvaluateOperator(task_id="score", checkpoint=trained, baseline=CHAMPION, dataset=data).output
    promoted = PromoteCheckpointOperator(task_id="promote", candidate=scores, model_name="day", metric="test_loss")
    promoted >> RayXLAPredictOperator(
        task_id="predict", checkpoint=CHAMPION, source=NEW_ROWS, trigger_rule="none_failed"
    )

variables = json.loads(os.environ.get("SCRIPT_VARIABLES", "{}"))
with DAG("day_by_hand", default_args={"working_dir": "../code", "runtime_env": {"env_vars": variables}}):
    folder = "{{ dag_run.conf.folder }}"
    chain(
        RayJobOperator(task_id="data", entrypoint=f"python preprocess_by_hand.py {SOURCE} {folder}"),
        RayJobOperator(task_id="train", entrypoint=f"python train_by_hand.py {folder} {BATCH}"),
        RayJobOperator(task_id="score", entrypoint=f"python use_by_hand.py {folder} {BATCH}"),
        RayJobOperator(task_id="predict", entrypoint=f"python use_by_hand.py {folder} {BATCH} {NEW_ROWS}"),
    )
