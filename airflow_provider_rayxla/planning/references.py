"""Arguments that name a dataset, a checkpoint or a fitted state: a URI, an alias or an upstream task's result."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Manifest, Reading
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.store.backends.storage import check_uri
from airflow_provider_rayxla.store.datasets import states
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Alias

_TYPE_OPTIONS = ("column_types", "date_formats")
_IF_ALIAS_IS_MISSING = {
    "warm_start": "does not exist yet, so this is a cold start",
    "state_from": "does not exist yet, so `fit` runs",
    "extend_from": "does not exist yet, so `fit` gets previous=None",
    "checkpoint": "does not exist yet, so there is nothing to evaluate",
}


def resolve_dataset(inputs: Inputs) -> Dataset | None:
    if not inputs.given.has("dataset"):
        return None
    uri = check_uri(inputs.given.read("dataset", arguments.as_uri, "dataset_uri"), "dataset")
    inputs.store.mark_used(uri)
    inputs.seen.reads.append(uri)
    inputs.seen.dataset = Dataset.open(inputs.store.storage, uri)
    return inputs.seen.dataset


def _follow(inputs: Inputs, alias: Alias, name: str, *, missing_ok: bool) -> str | None:
    """Resolve an alias, and remember the answer, so that a retry is the same job even if the alias has moved since."""
    pins = inputs.record.pins
    if str(alias) not in pins or (pins[str(alias)] is None and not missing_ok):
        current = alias.current()
        pins[str(alias)] = current.checkpoint_uri if current else None
    uri = pins[str(alias)]
    if uri is None and not missing_ok:
        near = did_you_mean(str(alias), map(str, Alias.all(alias.store)))
        raise ConfigurationError(f"{name} is {alias}, but nothing was promoted to it in {alias.store.root}.{near}")
    inputs.log.info("[rayxla] %s is %s, which %s.", name, alias, f"names {uri}" if uri else _IF_ALIAS_IS_MISSING[name])
    return uri


def resolve_checkpoint(inputs: Inputs, name: str, value: Any, *, missing_ok: bool) -> Checkpoint | None:
    """Open the checkpoint that an argument names. With `missing_ok`, return None for an alias that does not exist."""
    text = arguments.as_uri(name, value, "checkpoint_uri")
    alias = Alias.parse(inputs.store, text)
    uri = _follow(inputs, alias, name, missing_ok=missing_ok) if alias else check_uri(text, name)
    if uri is None:
        return None
    inputs.store.mark_used(uri)
    inputs.seen.reads += [text, uri]
    if alias:
        inputs.seen.contents[name] = f"{alias}, which named {uri}"
    return Checkpoint.open(inputs.store.storage, uri)


def resolve_state(
    inputs: Inputs, argument: str, reading: Reading, *, can_fit: bool
) -> tuple[str | None, list[RawColumn]]:
    """Return the URI of the state that `argument` names, and the raw columns that it was fitted on.

    A state from another store is copied into this one.
    """
    store, value = inputs.store, arguments.literal(inputs.given[argument])
    if arguments.unset(value):
        return None, []
    if isinstance(value, Mapping):
        key = next((key for key in ("checkpoint_uri", "dataset_uri") if value.get(key)), "state_uri")
        value = arguments.as_uri(argument, value, key)
    name = arguments.as_text(argument, value)
    record: Manifest | CheckpointMetadata | None = None
    if name.endswith(".json"):
        record = Dataset.open(store.storage, name).record
    elif not name.endswith(states.SUFFIX):
        if (checkpoint := resolve_checkpoint(inputs, argument, name, missing_ok=can_fit)) is None:
            return None, []
        record = checkpoint.record
    uri = record.state_uri if record else name if name.endswith(states.SUFFIX) else None
    if uri is None:
        raise ConfigurationError(f"{argument} is {name}, which was made without a fitted state.")
    store.mark_used(uri)
    inputs.seen.reads.append(name)
    if store.storage.stat(uri) is None:
        raise ConfigurationError(f"{argument} is {name}, whose state {uri} is gone.")
    if not uri.startswith(store.uri("")):
        uri = store.put_bytes("states", store.storage.read(uri), states.SUFFIX)
    return uri, _fitted_on(record, reading) if record else []


def _fitted_on(record: Manifest | CheckpointMetadata, reading: Reading) -> list[RawColumn]:
    """Return the raw columns of an earlier dataset or model.

    If this task declares another type or date format for a column, that column keeps its position but not its type.
    """
    if record.contract is None or record.recipe is None:
        return []
    old, new = record.recipe.reading.read_options, reading.read_options
    return [
        RawColumn(column.name, "null")
        if any(old.get(key, {}).get(column.name) != new.get(key, {}).get(column.name) for key in _TYPE_OPTIONS)
        else column
        for column in record.contract.raw
    ]
