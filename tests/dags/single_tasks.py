"""One DAG per operator, with one task named `task` whose arguments a test passes in the run's conf."""

from datetime import timedelta

from airflow.sdk import DAG

import airflow_provider_rayxla as provider

REQUIRED = {
    "RayPreprocessOperator": {"source": ""},
    "RayXLATrainOperator": {"model": "", "device": "xla-cpu"},
}


def take_arguments(context):
    for name, value in context["dag_run"].conf.items():
        setattr(context["task"], name, timedelta(seconds=value) if name == "execution_timeout" else value)


for name, required in REQUIRED.items():
    for suffix, retries in (("", 0), ("_retried", 1)):
        defaults = {"working_dir": "../user_code", "retries": retries, "retry_delay": timedelta(0)}
        with DAG(name + suffix, default_args=defaults, max_active_runs=64):
            getattr(provider, name)(task_id="task", pre_execute=take_arguments, **required)
