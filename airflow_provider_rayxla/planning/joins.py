"""The arguments that give a row more than its own values: `joins`, `group_by`, `order_by` and `lookback`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.data.read_options import FORMATS, check_read_options
from airflow_provider_rayxla.planning.arguments import (
    Arguments,
    as_choice,
    as_dict,
    as_names,
    as_number,
    as_seconds,
    as_text,
    is_duration,
    literal,
    unset,
)
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.planning.sources import Sources
from airflow_provider_rayxla.protocol.dataset import Grouping, Listing
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.joins import Join, check_size

_KEYS = ("source", "on", "as_of", "tolerance", "prefix", "format", "read_options")
Uploads = dict[str, bytes | Path]


def read_grouping(given: Arguments) -> Grouping | None:
    group_by, order_by = (list(dict.fromkeys(given.read(name, as_names))) for name in ("group_by", "order_by"))
    lookback = given.optional("lookback", as_seconds)
    if lookback is not None and not order_by:
        raise ConfigurationError("lookback is given, but no order_by, whose first column holds the rows' times.")
    if both := set(group_by) & set(order_by):
        raise ConfigurationError(f"{min(both)!r} is in both group_by and order_by, but is the same within each group.")
    if not group_by and not order_by:
        return None
    if not given.has("transform"):
        raise ConfigurationError("group_by and order_by decide what a transform gets, but there is no transform.")
    return Grouping(group_by, order_by, None if lookback is None else round(lookback * 1e6))


def _pairs(name: str, value: Any) -> list[list[str]]:
    """Columns that have the same name on both sides, or a dict from the rows' name to the table's."""
    if isinstance(value := literal(value), Mapping):
        return [[as_text(name, own), as_text(name, theirs)] for own, theirs in value.items()]
    return [[column, column] for column in dict.fromkeys(as_names(name, value))]


def _join(name: str, given: Any) -> Join:
    if not isinstance(given, Mapping):
        raise ConfigurationError(f"{name} is {repr(given)[:200]}, but must be a dict with 'source' and 'on'.")
    for key in (key for key in given if key not in _KEYS):
        raise ConfigurationError(f"{name} has no {key!r}.{did_you_mean(str(key), _KEYS) or f' It takes {_KEYS}.'}")
    values = {key: value for key, value in given.items() if not unset(value)}
    on, as_of = (_pairs(f"{name}[{key!r}]", values.get(key)) for key in ("on", "as_of"))
    if "source" not in values or not (on or as_of) or len(as_of) > 1:
        raise ConfigurationError(f"{name} needs a 'source', and columns in 'on' or one in 'as_of', or both.")
    tolerance = values.get("tolerance")
    if tolerance is not None:
        if not as_of:
            raise ConfigurationError(f"{name} has a 'tolerance', but no 'as_of'.")
        what = f"{name}['tolerance']"
        tolerance = as_seconds(what, tolerance) if is_duration(tolerance) else as_number(what, tolerance, minimum=0)
    format = as_choice(f"{name}['format']", values["format"], FORMATS) if "format" in values else None
    options = check_read_options(format, as_dict(f"{name}['read_options']", values.get("read_options")))
    if isinstance(options.get("catalog"), Mapping):
        raise ConfigurationError(
            f"{name} gives a catalog's properties, which may be secret and would be stored with the model. Name a "
            "catalog of PyIceberg's configuration instead."
        )
    prefix = as_text(f"{name}['prefix']", values["prefix"]) if "prefix" in values else ""
    # As in pandas, the time may be named among the keys too.
    join = Join(
        [], [pair for pair in on if pair not in as_of], next(iter(as_of), None), tolerance, prefix, format, options
    )
    if "columns" in options:
        options["columns"] = list(dict.fromkeys([*(theirs for _, theirs in join.pairs), *options["columns"]]))
    return join


def list_table(inputs: Inputs, join: Join, source: Any, uploads: Uploads) -> tuple[Join, Listing]:
    """The join with `source` as its table, and the files that this has now."""
    sources = Sources(inputs, join.format, join.read_options, argument="a join's source")
    if isinstance(source := literal(source), list) and not source:
        raise ConfigurationError("A join's source is an empty list.")
    files = sources.files(source)
    uploads.update(sources.uploads)
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    if files and files[0].format:
        # A DataFrame or records stay with the model, and are later read as the file that they have become.
        options = {key: value for key, value in join.read_options.items() if key == "null_values"}
        join, patterns = replace(join, format=None, read_options=options), [files[0].uri]
    join = replace(join, source=[str(pattern) for pattern in patterns])
    check_size(join, sum(file.size for file in files))
    return join, Listing(replace(sources.reading, format=None) if files and files[0].format else sources.reading, files)


def read_joins(inputs: Inputs, uploads: Uploads) -> tuple[list[Join], list[Listing]]:
    entries = literal(inputs.given["joins"]) if inputs.given.has("joins") else []
    entries = [entries] if isinstance(entries, Mapping) else entries
    if isinstance(entries, str) or not isinstance(entries, Sequence):
        raise ConfigurationError(f"joins is {repr(entries)[:200]}, but must be a list of dicts with 'source' and 'on'.")
    found = [
        list_table(inputs, _join(f"joins[{at}]", entry), entry["source"], uploads) for at, entry in enumerate(entries)
    ]
    return [join for join, _ in found], [listing for _, listing in found]
