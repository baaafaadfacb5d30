"""A runtime environment as part of a recipe, and a checkpoint's as part of a later task's."""

import json
from dataclasses import replace

from airflow_provider_rayxla.jobs.packaging.environment import FILES_WITH_TOKENS, Environment
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.secrets import HIDDEN, hide_in_urls


def _agree(one: str, other: str | None) -> bool:
    """Two checksums of a variable. A secret has none, except in a recipe of format 1."""
    return other is not None and (one == other or HIDDEN in (one, other))


def _checksums(environment: Environment) -> dict[str, str]:
    variables = environment.without_secrets.get("env_vars", {})
    # Credentials rotate, and choose no rows.
    counted = (name for name in variables if not name.startswith("AWS_"))
    return {name: HIDDEN if environment.is_secret(name) else digest(variables[name]) for name in counted}


def in_environment(preparation: Preparation, environment: Environment) -> Preparation:
    """With the fields that stand for a job's runtime environment."""
    runtime_env = {
        key: value for key, value in environment.without_secrets.items() if key not in ("env_vars", "config")
    }
    return replace(preparation, runtime_env=runtime_env, variables=_checksums(environment))


def without_secrets(preparation: Preparation, environment: Environment) -> Preparation:
    """A stored preparation as it may be stored again. One of format 1 has tokens, and checksums of secrets."""
    variables, given = dict(preparation.variables), environment.runtime_env.get("env_vars", {})
    for name, checksum in preparation.variables.items():
        if environment.is_secret(name):
            variables[name] = HIDDEN
        elif name in given and checksum == digest(given[name]):
            variables[name] = digest(hide_in_urls(given[name]))
    return replace(preparation, runtime_env=hide_in_urls(preparation.runtime_env), variables=variables)


def as_trained(preparation: Preparation, environment: Environment) -> Preparation:
    """A model's preparation in today's environment, which must still hold the transform's variables."""
    trained, today = without_secrets(preparation, environment), in_environment(preparation, environment)
    if missing := [name for name, old in trained.variables.items() if not _agree(old, today.variables.get(name))]:
        raise ConfigurationError(
            f"The model's transform ran with {name_some(missing)} in runtime_env['env_vars'], whose values are not "
            "stored. Give this task the same values, so that the rows are prepared the same way. A secret may have "
            "a new value, if Airflow knows it by its name: see [core] sensitive_var_conn_names."
        )
    return today


def alike(one: Preparation, other: Preparation) -> bool:
    """Whether the two prepare rows the same way, whatever secrets they were given."""
    first, second = (replace(each, runtime_env=hide_in_urls(each.runtime_env), variables={}) for each in (one, other))
    return (
        first == second
        and one.variables.keys() == other.variables.keys()
        and all(_agree(checksum, other.variables[name]) for name, checksum in one.variables.items())
    )


def over_stored(environment: Environment, stored: Json) -> Environment:
    """The task's environment, with the `runtime_env` of a checkpoint for what the task leaves open."""
    taken = {key: value for key, value in stored.items() if key not in (*environment.runtime_env, FILES_WITH_TOKENS)}
    if hidden := {key: value for key, value in taken.items() if HIDDEN in json.dumps(value)}:
        raise ConfigurationError(
            f"The model was trained with credentials in a URL of runtime_env, which are not stored. Give this task "
            f"runtime_env={json.dumps(hidden)}, with today's credentials in place of {HIDDEN}."
        )
    merged = replace(environment, runtime_env={**taken, **environment.runtime_env})
    needed = stored.get(FILES_WITH_TOKENS, {}) if merged.installs_from_code else {}
    if missing := [name for name in needed if name not in (*environment.with_tokens, *environment.files)]:
        raise ConfigurationError(
            f"The model's packages are installed from {name_some(missing)}, which had credentials in a URL and is not "
            "stored. Give this task the working_dir that has it, or the packages in a runtime_env of its own."
        )
    # Today's file may have a placeholder for the token, and is then an ordinary one.
    today = {name: environment.files[name] for name in needed if name in environment.files}
    return replace(merged, with_tokens={**environment.with_tokens, **today})
