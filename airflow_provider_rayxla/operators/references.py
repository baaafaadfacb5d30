"""Arguments that name a checkpoint or a fitted state: a URI, or an upstream task's result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.operators import arguments
from airflow_provider_rayxla.operators.lifecycle import Attempt
from airflow_provider_rayxla.store import states
from airflow_provider_rayxla.store.checkpoints import Checkpoint
from airflow_provider_rayxla.store.datasets import Dataset
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.store.storage import check_uri


def resolve_checkpoint(attempt: Attempt, store: Store, name: str, value: Any, *, missing_ok: bool) -> Checkpoint | None:
    """None if the argument is not set."""
    if arguments.unset(value):
        return None
    return Checkpoint.open(store.storage, check_uri(arguments.as_uri(name, value, "checkpoint_uri"), name))


def resolve_state(attempt: Attempt, store: Store, value: Any, *, can_fit: bool) -> str | None:
    """The state that `state_from` names, copied into this store if it is in another."""
    value = arguments.literal(value)
    if arguments.unset(value):
        return None
    if isinstance(value, Mapping):
        key = next((key for key in ("checkpoint_uri", "dataset_uri") if value.get(key)), "state_uri")
        value = arguments.as_uri("state_from", value, key)
    name = arguments.as_text("state_from", value)
    uri: str | None
    if name.endswith(states.SUFFIX):
        uri = name
    elif name.endswith(".json"):
        uri = Dataset.open(store.storage, name).state_uri
    elif checkpoint := resolve_checkpoint(attempt, store, "state_from", name, missing_ok=can_fit):
        uri = checkpoint.metadata.get("state_uri")
    else:
        return None
    if uri is None:
        raise ConfigurationError(f"state_from is {name}, which was made without a fitted state.")
    if store.storage.stat(uri) is None:
        raise ConfigurationError(f"state_from is {name}, whose state {uri} is gone.")
    return uri if uri.startswith(store.uri("")) else store.put_bytes("states", store.storage.read(uri), states.SUFFIX)
