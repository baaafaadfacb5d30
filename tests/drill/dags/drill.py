from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_rayxla import PromoteCheckpointOperator, RayPreprocessOperator, RayXLATrainOperator

for mode in ("blocking", "deferred"):
    defaults = {
        "store": "{{ dag_run.conf.store }}",
        "working_dir": "../../user_code",
        "deferrable": mode == "deferred",
        "retries": 5,
        "retry_delay": timedelta(seconds=1),
    }
    with DAG(mode, default_args=defaults):
        data = RayPreprocessOperator(
            task_id="preprocess",
            source="s3://raw/drill",
            transform="features:encode",
            splits={"train": 0.8, "val": 0.2},
        ).output
        trained = RayXLATrainOperator(
            task_id="train",
            model="resumable:Drilled",
            model_kwargs={"steps": "{{ dag_run.conf.steps }}"},
            dataset=data,
            collate="resumable:jitter",
            global_batch_size=16,
            trainer_kwargs={"max_epochs": 3, "accumulate_grad_batches": 2},
            checkpoint_every=4,
            monitor="val_loss",
            device="xla-cpu",
            num_workers=2,
            # All of a node, so that the workers are on different ones.
            resources_per_worker={"CPU": 2},
        ).output
        PromoteCheckpointOperator(task_id="promote", candidate=trained, model_name="drilled", metric="val_loss")
