"""One DAG per operator, with one task named `task` whose arguments a test passes in the run's conf."""

from datetime import timedelta

from airflow.sdk import DAG, task

import airflow_provider_rayxla as provider

REQUIRED = {
    "gated": {},
    "CheckDataOperator": {"data": ""},
    "RayXLAEvaluateOperator": {"checkpoint": "", "device": "xla-cpu"},
    "RayXLAPredictOperator": {"checkpoint": "", "device": "xla-cpu"},
    "PromoteCheckpointOperator": {
        "candidate": "",
        "model_name": "",
        "metric": "score",
        "metric_mode": {"score": "min"},
    },
    "RollbackModelOperator": {"model_name": ""},
    "PruneStoreOperator": {"older_than": ""},
    "RayJobOperator": {"entrypoint": ""},
    "RayJobSensor": {"job_id": ""},
    "RayPreprocessOperator": {"source": ""},
    "RayXLATrainOperator": {"model": "", "device": "xla-cpu"},
}


def gated(gate=None, value=None, variable=None):
    import os
    import time
    from pathlib import Path

    if variable:
        print(variable, "is", os.environ[variable])
    print(" 50%|#####     | 5/10 [00:01<00:01,  4.90it/s]\n\x1b[32mat the" + " gate\x1b[0m")
    while not Path(gate).exists():
        time.sleep(0.1)
    if Path(gate).read_text() == "raise":
        raise KeyError("the gate " + "said so")
    return value


def fail_once(context, result):
    if context["dag_run"].conf.get("fail_once") and context["ti"].try_number == 1:
        raise RuntimeError("The task fails after its work is done.")


def take_arguments(context):
    for name, value in context["dag_run"].conf.items():
        setattr(context["task"], name, timedelta(seconds=value) if name == "execution_timeout" else value)


for name, required in REQUIRED.items():
    for suffix, retries in (("", 0), ("_retried", 1)):
        defaults = {"working_dir": "../user_code", "retries": retries, "retry_delay": timedelta(0)}
        with DAG(name + suffix, default_args=defaults, max_active_runs=64):
            options = {"task_id": "task", "pre_execute": take_arguments, "post_execute": fail_once, **required}
            task.ray(gated, **options)() if name == "gated" else getattr(provider, name)(**options)
