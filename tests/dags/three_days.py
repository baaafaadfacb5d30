"""A retrain loop and the prediction that it triggers. The test edits the code between its days."""

from airflow.sdk import DAG, Asset

import airflow_provider_rayxla as rayxla

defaults = {"store": "{{ params.store }}", "working_dir": "{{ params.code }}", "device": "cpu"}

with DAG("retrain", default_args=defaults, params={"store": "", "code": "", "source": "", "lr": 0.05}):
    data = rayxla.RayPreprocessOperator(
        task_id="preprocess",
        source="{{ params.source }}",
        transform="features:encode",
        splits={"train": 0.7, "test": 0.3},
        outlets=[Asset("points")],
    ).output
    trained = rayxla.RayXLATrainOperator(
        task_id="train",
        model="model:Line",
        model_kwargs={"lr": "{{ params.lr }}"},
        dataset=data,
        global_batch_size=16,
        trainer_kwargs={"max_epochs": 4},
    ).output
    new = rayxla.RayXLAEvaluateOperator(task_id="new", checkpoint=trained["checkpoint_uri"], dataset=data).output
    old = rayxla.RayXLAEvaluateOperator(
        task_id="old", checkpoint="line@production", dataset=data, missing_ok=True
    ).output
    rayxla.PromoteCheckpointOperator(task_id="promote", candidate=new, baseline=old, model_name="line", metric="error")

with DAG("on_promotion", schedule=[rayxla.model_asset("line")], is_paused_upon_creation=True):
    rayxla.RayXLAPredictOperator(
        task_id="predict",
        store="{{ var.value.line_store }}",
        checkpoint="line@production",
        source="{{ var.value.line_source }}",
        keep_columns=["name"],
        device="xla-cpu",
        num_workers=2,
    )
