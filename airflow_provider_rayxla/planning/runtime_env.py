"""Recording a runtime environment in a recipe, and restoring a checkpoint's environment for a later task."""

import json
from dataclasses import replace

from airflow_provider_rayxla.jobs.packaging.environment import FILES_WITH_TOKENS, Environment
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.secret_names import describes_the_machine, names_a_secret
from airflow_provider_rayxla.protocol.secrets import HIDDEN, UNSET, hide_in_urls, is_checksum_of, same_checksum


def _is_aws_credential(name: str) -> bool:
    """Whether a variable is an AWS credential. Even its name is not recorded, as another task may use a role."""
    return name.startswith("AWS_") and names_a_secret(name)


def _agree(name: str, trained: str, today: str | None) -> bool:
    """Whether a variable has the same value as in training, as far as their checksums can tell."""
    if today is None:
        return False
    if trained == HIDDEN:
        return True
    if today == HIDDEN:
        # Training recorded a checksum and today's value is hidden. Format 1 stored checksums even of secrets, so this
        # is accepted for a name that looks secret. Format 2 stored none for any such name, even `MAX_TOKENS`.
        return names_a_secret(name)
    return same_checksum(name, trained, today)


def _needed(variables: dict[str, str]) -> dict[str, str]:
    return {name: checksum for name, checksum in variables.items() if not describes_the_machine(name)}


def in_environment(preparation: Preparation, environment: Environment) -> Preparation:
    """Return the preparation with the job's runtime environment and the checksums of its variables filled in."""
    runtime_env = {key: value for key, value in environment.for_store.items() if key != "config"}
    variables = {name: environment.checksum(name) for name in environment.variables if not _is_aws_credential(name)}
    return replace(preparation, runtime_env=runtime_env, variables=variables)


def without_secrets(preparation: Preparation, environment: Environment) -> Preparation:
    """Make a stored preparation safe to store again. In format 1, it may hold tokens and checksums of secrets."""
    variables, given = dict(preparation.variables), environment.variables
    for name, checksum in preparation.variables.items():
        if environment.is_secret(name):
            variables[name] = HIDDEN
        elif name in given and not checksum.startswith(HIDDEN) and is_checksum_of(name, checksum, given[name]):
            variables[name] = environment.checksum(name)
    return replace(preparation, runtime_env=hide_in_urls(preparation.runtime_env), variables=variables)


def as_trained(preparation: Preparation, environment: Environment) -> Preparation:
    """Return a model's preparation for today's environment. Refuse if a variable that it ran with has changed."""
    trained, today = without_secrets(preparation, environment), in_environment(preparation, environment)
    needed = _needed(trained.variables)
    if differing := [name for name in needed if not _agree(name, needed[name], today.variables.get(name))]:
        raise ConfigurationError(
            f"The model's transform ran with {name_some(differing)} in runtime_env['env_vars'], whose values are not "
            "stored. Give this task the same values, so that the rows are prepared the same way. A secret may have "
            "a new value, if it comes from a connection or its name is in [core] sensitive_var_conn_names."
        )
    # A variable that was added since training must not reach the transform. AWS variables are exempt, because formats 1
    # and 2 did not record whether they were set.
    added = [name for name in _needed(today.variables) if name not in needed and not name.startswith("AWS_")]
    unset = {name: UNSET for name in added if not environment.is_secret(name)}
    return replace(today, variables=today.variables | unset)


def alike(trained: Preparation, other: Preparation) -> bool:
    """Whether `other` prepares rows the way that a model's did, whatever secrets they were given."""
    first, second = (
        replace(each, runtime_env=hide_in_urls(each.runtime_env), variables={}) for each in (trained, other)
    )
    ours, theirs = _needed(trained.variables), _needed(other.variables)
    return (
        first == second
        and ours.keys() == theirs.keys()
        and all(_agree(name, ours[name], theirs[name]) for name in ours)
    )


def over_stored(environment: Environment, stored: Json) -> Environment:
    """Return the task's environment, taking from a checkpoint's `runtime_env` whatever the task does not set."""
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
    # Today's version of such a file may have a placeholder instead of the token. It is then among the ordinary files,
    # and must be shipped too.
    today = {name: environment.files[name] for name in needed if name in environment.files}
    return replace(merged, with_tokens={**environment.with_tokens, **today})
