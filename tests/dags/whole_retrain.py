"""The README's DAG, followed by a prediction with the promoted model."""

from airflow.sdk import DAG

import airflow_provider_rayxla as rayxla

defaults = {
    "store": "{{ params.store }}",
    "working_dir": "../user_code",
    "device": "{{ params.device }}",
    "deferrable": True,
}

with DAG("whole_retrain", default_args=defaults, params={"store": "", "source": "", "device": "xla-cpu"}):
    data = rayxla.RayPreprocessOperator(
        task_id="data",
        source="{{ params.source }}/known.csv",
        transform="optional_label:encode",
        feature_columns=["a", "b", "c", "d"],
        splits={"train": 0.8, "test": 0.2},
    ).output
    trained = rayxla.RayXLATrainOperator(
        task_id="train",
        model="models:Predicting",
        dataset=data,
        global_batch_size=16,
        trainer_kwargs={"max_epochs": 3},
    ).output
    rayxla.CheckDataOperator(task_id="check", data=data, reference="whole@production") >> trained
    new = rayxla.RayXLAEvaluateOperator(task_id="new", checkpoint=trained, dataset=data).output
    old = rayxla.RayXLAEvaluateOperator(task_id="old", checkpoint="whole@production", dataset=data, missing_ok=True)
    promote = rayxla.PromoteCheckpointOperator(
        task_id="promote", candidate=new, baseline=old.output, model_name="whole", metric="val_loss"
    )
    promote >> rayxla.RayXLAPredictOperator(
        task_id="predict", checkpoint="whole@production", source="{{ params.source }}/coming.csv", keep_columns="id"
    )
