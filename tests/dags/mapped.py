"""Every kind of task, mapped, with default_args. Tests run it through the scheduler and through `dag.test()`."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

from airflow_provider_rayxla import RayJobOperator, RayJobSensor, RayPreprocessOperator, RayXLATrainOperator

defaults = {"working_dir": "../user_code", "deferrable": True, "store": "{{ params.store }}", "device": "xla-cpu"}

with DAG("mapped", default_args=defaults, params={"store": ""}) as dag:
    jobs = RayJobOperator.partial(task_id="submit", wait_for_completion=False).expand(entrypoint=["echo 1", "echo 2"])
    RayJobSensor.partial(task_id="sense", poke_interval=1).expand(job_id=jobs.output)

    @task.ray
    def double(number, run_id=None):
        return {"twice": 2 * number, "run_id": run_id}

    double.expand(number=[3, 4])
    RayPreprocessOperator.partial(task_id="preprocess").expand(source=[[{"a": 1}, {"a": 2}]])

with DAG("waiting", default_args=defaults, params={"store": ""}):
    RayXLATrainOperator.partial(task_id="train", model="models:Regression", device="gpu").expand(num_workers=[1, 3])
    EmptyOperator(task_id="other")

if __name__ == "__main__":
    import sys

    sys.exit(dag.test(run_conf={"store": sys.argv[1]}).state != "success")
