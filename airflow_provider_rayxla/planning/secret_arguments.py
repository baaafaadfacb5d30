"""Refusing a task whose arguments or code hold a secret, since the store keeps both in plain text."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.planning.arguments import Arguments, literal
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.secret_names import names_a_secret, names_a_setting
from airflow_provider_rayxla.protocol.secrets import distinctive, find_secret, written_forms

# These are stored without their secrets, or not at all, or they only name what the store has already.
_NOT_STORED = (
    *("runtime_env", "working_dir", "store", "ray_cluster"),
    *("dataset", "checkpoint", "baseline", "warm_start", "resume_from", "state_from", "extend_from"),
)
_WAY_OUT = "Pass it in runtime_env['env_vars'], whose values are not stored, and read it from os.environ in your code."


def _without_settings(value: Any, secrets: frozenset[str]) -> Any:
    """Drop the entries that Airflow masks but that are no secrets, such as the value of a Variable `tokenizer_name`."""
    if not isinstance(value, Mapping):
        return value
    return {
        key: _without_settings(item, secrets)
        for key, item in value.items()
        if not (isinstance(item, str) and item in secrets and names_a_setting(str(key)))
    }


def _under_secret_name(value: Any, place: str, secrets: frozenset[str]) -> str | None:
    """Find a secret under a key such as `password`. There, even a match with a common word is no coincidence."""
    if not isinstance(value, Mapping):
        return None
    for key, item in value.items():
        inner = f"{place}[{key!r}]"
        if isinstance(item, str) and item in secrets and names_a_secret(str(key)):
            return inner
        if found := _under_secret_name(item, inner, secrets):
            return found
    return None


def refuse_in_value(place: str, value: Any, secrets: frozenset[str], public: str) -> None:
    value = _without_settings(value, secrets)
    found = find_secret(value, place, distinctive(secrets, public)) or _under_secret_name(value, place, secrets)
    if found:
        raise ConfigurationError(
            f"{found} holds a secret of an Airflow connection or Variable, and the store would keep it in plain text. "
            f"{_WAY_OUT} For a bucket's keys, use source_conn_id."
        )


def refuse_in_arguments(given: Arguments, names: Iterable[str], secrets: frozenset[str], public: str) -> None:
    for name in names:
        if name in _NOT_STORED or name.endswith("_conn_id"):
            continue
        value = literal(given[name])
        if name == "read_options" and isinstance(value, Mapping):
            # An Iceberg catalog is used in Airflow alone.
            value = {option: item for option, item in value.items() if option != "catalog"}
        refuse_in_value(name, value, secrets, public)


def refuse_in_code(files: Mapping[str, Path], secrets: frozenset[str], public: str) -> None:
    forms = [form.encode(errors="replace") for secret in distinctive(secrets, public) for form in written_forms(secret)]

    def has_secret(path: Path) -> bool:
        content = path.read_bytes()
        return any(form in content for form in forms)

    if forms and (found := [name for name, path in files.items() if has_secret(path)]):
        raise ConfigurationError(
            f"working_dir has a secret of an Airflow connection or Variable in {name_some(found)}, and the store would "
            f"keep it in plain text. {_WAY_OUT} If the job does not need the file, name it in a .rayignore file."
        )
