"""Airflow's connections, from a command instead of a task."""

import os


def use_airflow_database() -> None:
    """Outside a task, the SDK looks in Airflow's database only if this private variable says so, as Airflow's CLI does.

    Call it before anything imports Airflow.
    """
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "ERROR")
