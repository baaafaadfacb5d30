"""The errors that tasks raise, for DAGs and programs to catch."""

from airflow_provider_rayxla.protocol.errors import *  # noqa: F403
