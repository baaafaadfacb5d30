"""Planning a job that runs any command."""

import shlex

from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_text
from airflow_provider_rayxla.planning.plan import Plan
from airflow_provider_rayxla.planning.resources import entrypoint_resources


def plan(given: Arguments, environment: Environment) -> Plan:
    words = given["entrypoint"]
    command = as_text("entrypoint", shlex.join(map(str, words)) if isinstance(words, list | tuple) else words)
    wants, wait = entrypoint_resources(given), given.read("wait_for_completion", as_bool)
    return Plan({"entrypoint": command, "wants": wants}, environment, command=command, wants=wants, wait=wait)
