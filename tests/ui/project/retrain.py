"""A retrain DAG with a sweep, which a test commits to a Git repository beside tests/user_code."""

from airflow.sdk import DAG, Asset, task

import airflow_provider_rayxla as rayxla

defaults = {"working_dir": ".", "store": "{{ params.store }}", "device": "cpu"}

with DAG("retrain", default_args=defaults, params={"store": "", "source": "", "epochs": 3, "ships": True}):
    dataset = rayxla.RayPreprocessOperator(
        task_id="prepare",
        source="{{ params.source }}/*.csv",
        transform="features:encode",
        splits={"train": 0.8, "val": 0.2},
        inlets=[Asset("s3://raw/declared")],
    ).output
    sweep = rayxla.RayXLATrainOperator.partial(
        task_id="train",
        model="models:Predicting",
        dataset=dataset,
        global_batch_size=16,
        warm_start="line@production",
        trainer_kwargs="{{ {'max_epochs': params.epochs} }}",
        runtime_env={"env_vars": {"HUB_TOKEN": "not-for-the-tab"}},
    ).expand(model_kwargs=[{"lr": 0.0001}, {"lr": 0.02}])

    @task.short_circuit
    def best(results, params=None):
        return params["ships"] and min(results, key=lambda result: result["metrics"]["val_loss"])

    @task
    def worst(results):
        return max(results, key=lambda result: result["metrics"]["val_loss"])

    score = rayxla.RayXLAEvaluateOperator(
        task_id="score",
        checkpoint=best(sweep.output),
        baseline=worst(sweep.output),
        slice_by="side",
        dataset=dataset,
        split="val",
        deferrable=True,
    )
    promote = rayxla.PromoteCheckpointOperator(
        task_id="promote", candidate=score.output, model_name="line", metric="val_loss"
    )
    promote >> rayxla.RayXLAPredictOperator(
        task_id="predict", checkpoint="line@production", source="{{ params.source }}/0.csv"
    )
