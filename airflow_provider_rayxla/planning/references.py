"""Arguments that name a dataset, a checkpoint or a fitted state: a URI, an alias or an upstream task's result."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Manifest, Reading
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import check_uri
from airflow_provider_rayxla.store.datasets import states
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Reference

_TYPE_OPTIONS = ("column_types", "date_formats")
_IF_ALIAS_IS_MISSING = {
    "warm_start": "does not exist yet, so this is a cold start",
    "state_from": "does not exist yet, so `fit` runs",
    "extend_from": "does not exist yet, so `fit` gets previous=None",
    "baseline": "does not exist yet, so there is nothing to compare with",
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


def _follow(inputs: Inputs, reference: Reference, name: str, *, missing_ok: bool) -> str | None:
    """Resolve an alias, and remember the answer, so that a retry is the same job even if the alias has moved since."""
    record, key = inputs.record, str(reference)
    if key not in record.pins or (record.pins[key] is None and not missing_ok):
        found = reference.find()
        record.pins[key] = found.checkpoint_uri if found else None
        if found:
            record.versions[key] = f"{reference.alias}:{found.version}"
    uri = record.pins[key]
    if uri is None and not missing_ok:
        raise ConfigurationError(f"{name} is {reference}. {reference.missing().message}")
    said = f"names {uri}" if uri else _IF_ALIAS_IS_MISSING[name]
    inputs.log.info("[rayxla] %s is %s, which %s.", name, reference, said)
    return uri


def _reference(inputs: Inputs, name: str, value: Any, as_of: int | None) -> tuple[str, Reference | None]:
    text = arguments.as_uri(name, value, "checkpoint_uri")
    return text, Reference.parse(inputs.store, text, as_of)


def resolve_checkpoint(
    inputs: Inputs, name: str, value: Any, *, missing_ok: bool, as_of: int | None = None
) -> Checkpoint | None:
    """Open the checkpoint that an argument names. With `missing_ok`, return None for an alias that does not exist."""
    text, reference = _reference(inputs, name, value, as_of)
    uri = _follow(inputs, reference, name, missing_ok=missing_ok) if reference else check_uri(text, name)
    if uri is None:
        return None
    inputs.store.mark_used(uri)
    inputs.seen.reads += [str(reference.alias) if reference else text, uri]
    if reference:
        inputs.seen.contents[name] = f"{reference}, which named {uri}"
    return Checkpoint.open(inputs.store.storage, uri)


def resolved_version(inputs: Inputs, name: str, as_of: int | None) -> str | None:
    """The version, as "delay@production:3", that `resolve_checkpoint` found for the argument `name`."""
    return inputs.record.versions.get(str(_reference(inputs, name, inputs.given[name], as_of)[1]))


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
