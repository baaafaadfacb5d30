"""A runtime environment as part of a recipe, and a checkpoint's as part of a later task's."""

from __future__ import annotations

from dataclasses import replace

from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some


def in_environment(preparation: Preparation, environment: Environment) -> Preparation:
    """With the fields that stand for a job's runtime environment."""
    runtime_env = environment.runtime_env
    variables = runtime_env.get("env_vars", {})
    return replace(
        preparation,
        runtime_env={key: value for key, value in runtime_env.items() if key not in ("env_vars", "config")},
        # Credentials rotate, and choose no rows.
        variables={name: digest(value) for name, value in variables.items() if not name.startswith("AWS_")},
    )


def as_trained(preparation: Preparation, environment: Environment) -> Preparation:
    """A model's preparation in today's environment, which must still hold the transform's variables."""
    today = in_environment(preparation, environment)
    if missing := [name for name, value in preparation.variables.items() if today.variables.get(name) != value]:
        raise ConfigurationError(
            f"The model's transform ran with {name_some(missing)} in runtime_env['env_vars'], whose values are not "
            "stored. Give this task the same values, so that the rows are prepared the same way."
        )
    return today


def alike(one: Preparation, other: Preparation) -> bool:
    """Whether the two prepare rows the same way."""
    return one == other


def over_stored(environment: Environment, stored: Json) -> Environment:
    """The task's environment, with the `runtime_env` of a checkpoint for what the task leaves open."""
    return replace(environment, runtime_env={**stored, **environment.runtime_env})
