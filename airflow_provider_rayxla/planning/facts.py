"""Summarizing a task's arguments, code and data for XCom, where the UI reads them."""

import hashlib
import json
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from airflow_provider_rayxla.jobs.packaging.environment import Secrets
from airflow_provider_rayxla.planning.arguments import as_json, literal
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.codec import digest, map_strings
from airflow_provider_rayxla.protocol.dataset import count_files
from airflow_provider_rayxla.protocol.facts import DataFacts, Facts
from airflow_provider_rayxla.protocol.profiles import names_an_id
from airflow_provider_rayxla.protocol.secrets import HIDDEN, hide_in_urls, hide_values
from airflow_provider_rayxla.protocol.statistics import Statistics
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Alias

# These limits keep each XCom value below 100 KB. An XCom backend may move a larger one out of Airflow's database.
_MOST_ARGUMENTS = 250
_MOST_CHARACTERS = 200
_MOST_FILES = 500
_MOST_COLUMNS = 400

_TAKE_RESULTS = ("dataset", "checkpoint", "warm_start", "resume_from", "state_from", "extend_from")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _named(value: Any) -> str:
    """Describe a value that JSON cannot hold. Avoid the default `repr`, whose memory address differs every time."""
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "shape") or isinstance(value, bytes) or " at 0x" in str(value):
        return f"{type(value).__name__}{tuple(getattr(value, 'shape', ())) or ''}"
    return str(value)


def _plain(value: Any, is_secret: Callable[[str], bool]) -> Any:
    if isinstance(value, Mapping | list | tuple) and len(value) > _MOST_ARGUMENTS:
        return f"{len(value):,} entries ({_checksum(repr(value))})"
    if isinstance(value, Mapping):
        return {str(key): HIDDEN if is_secret(str(key)) else _plain(item, is_secret) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, is_secret) for item in value]
    if isinstance(value, numbers.Real):
        # JavaScript rounds larger numbers, and JSON has no NaN, which fails the first comparison. Both become text.
        exact = value < 2**53 and not value <= -(2**53)
        return as_json("", value) if exact else str(value)
    return value if value is None or isinstance(value, str) else _named(value)


def _flat(name: str, value: Any, secrets: frozenset[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(f"{name}.{key}", item, secrets)
    elif name == "script" and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flat(f"{name}[{index}]", item, secrets)
    elif isinstance(value, str | list):
        safe = map_strings(hide_in_urls(value), lambda text: hide_values(text, secrets), keys=True)
        text = safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False)
        yield name, text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}… ({_checksum(text)})"
    elif value is not None:
        yield name, value


def _without_rows(source: Any) -> Any:
    """Replace records by their number, since data must stay out of XCom. `Seen.contents` has their checksums."""
    if isinstance(source, Mapping):
        return {split: _without_rows(literal(one)) for split, one in source.items()}
    is_records = isinstance(source, list | tuple) and source and isinstance(source[0], Mapping)
    return f"{len(source)} records" if is_records else source


def _argument(inputs: Inputs, name: str) -> Any:
    value = literal(inputs.given[name])
    if name in _TAKE_RESULTS and isinstance(value, Mapping):
        keys = ["dataset_uri", "state_uri"]
        if name != "dataset":
            keys.insert(0, "checkpoint_uri")
        return next(filter(None, map(value.get, keys)), None)
    if name == "joins" and isinstance(value, list | tuple):
        return {str(at): {**join, "source": _without_rows(literal(join["source"]))} for at, join in enumerate(value)}
    if name == "join_sources" and isinstance(value, list | tuple):
        return [_without_rows(literal(source)) for source in value]
    return _without_rows(value) if name in ("source", "history", "joins") else value


def _at_most(most: int, entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keep the first `most` entries. The others are replaced by one checksum, so that a change to them still shows."""
    listed = list(entries)
    return dict(listed[:most]) | ({"(all others)": digest(listed[most:])[:12]} if listed[most:] else {})


def flattened(arguments: Mapping[str, Any], secrets: Secrets) -> dict[str, Any]:
    """Each value under a name such as `model_kwargs.lr`.

    Secrets are masked here, before long values are shortened, because a part of a secret would not be recognized later.
    """
    plain = {name: _plain(value, secrets.may_be_name) for name, value in arguments.items()}
    return dict(pair for name, value in plain.items() for pair in _flat(name, value, secrets.values))


def of_task(inputs: Inputs, names: Iterable[str]) -> Facts:
    """Summarize a task that has been planned."""
    seen = inputs.seen
    flat = flattened({name: _argument(inputs, name) for name in names}, inputs.environment.secrets)
    code = sorted(seen.code.items(), key=lambda file: (not file[0].endswith(".py"), file[0]))
    return Facts(
        arguments=_at_most(_MOST_ARGUMENTS, (flat | seen.contents).items()),
        code=_at_most(_MOST_FILES, ((name, checksum[:12]) for name, checksum in code)),
        aliases=[name for name in seen.reads if Alias.parse(inputs.store, name)],
        bundle_version=inputs.task.bundle_version,
    )


def of_dataset(dataset: Dataset) -> DataFacts:
    version, record = dataset.source_version, dataset.record
    raw, text = record.raw_statistics or {}, {column.name for column in record.raw or [] if column.is_text}
    hidden = {name for name, own in raw.items() if own.low is None and name not in text}

    def shown(statistics: dict[str, Statistics] | None, most: int) -> dict[str, Statistics] | None:
        """An id that the transform passes on has no values here either."""
        pairs = islice((statistics or {}).items(), most)
        return {
            n: Statistics(own.values, own.nulls) if n in hidden or names_an_id(n) else own for n, own in pairs
        } or None

    return DataFacts(
        uri=dataset.uri,
        rows_by_split={split: dataset.rows(split) for split in dataset.splits},
        files=count_files(file for listed in dataset.record.sources.values() for file in listed),
        source_version=None if version is None else json.dumps(version),
        statistics=shown(dataset.statistics, _MOST_COLUMNS - min(len(raw), _MOST_COLUMNS // 2)),
        raw_statistics=shown(raw, _MOST_COLUMNS // 2),
        raw_types={column.name: column.type[:60] for column in (record.raw or [])[: _MOST_COLUMNS // 2]} or None,
        state=record.state_uri.rpartition("/")[2][:12] if record.state_uri else "none",
    )
