"""A training between the tasks that create and remove its cluster. The run's conf has the arguments by task."""

from airflow.sdk import DAG

from airflow_provider_rayxla import RayClusterCreateOperator, RayClusterDeleteOperator, RayXLATrainOperator


def take_arguments(context):
    for name, value in context["dag_run"].conf.get(context["task"].task_id, {}).items():
        setattr(context["task"], name, value)


with DAG("own_cluster", default_args={"pre_execute": take_arguments}):
    cluster = RayClusterCreateOperator(task_id="create", manifest={}).output
    RayXLATrainOperator(
        task_id="train",
        ray_cluster=cluster,
        working_dir="../user_code",
        model="models:HeldAtStepFour",
        datamodule="models:Points",
        device="cpu",
        checkpoint_every=2,
        trainer_kwargs={"max_epochs": 4, "limit_train_batches": 4},
        deferrable=True,
    )
    RayClusterDeleteOperator(task_id="delete", ray_cluster=cluster)
