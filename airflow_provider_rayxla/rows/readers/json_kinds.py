"""The type that holds all values which a JSON key has in one file.

A kind is the name of a scalar type, a list of the items' kind, or a dict of the keys' kinds.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.rows.readers.conversions import EXACT_IN_FLOAT, magnitude

Kind = str | list[Any] | dict[str, Any]

# "long" is a whole number that a float would round. "mixed" is text that also holds other values, written as JSON.
_TYPES = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "string": pa.string(),
    "mixed": pa.string(),
}
_WIDER = {("float", "int"): "float", ("int", "long"): "long"}
_SCALARS = {type(None): "null", bool: "bool", float: "float", str: "string"}


def merge(one: Kind, other: Kind) -> Kind:
    if one == other or other == "null":
        return one
    if one == "null":
        return other
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: merge(one.get(key, "null"), other.get(key, "null")) for key in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    if isinstance(one, str) and isinstance(other, str):
        return _WIDER.get((min(one, other), max(one, other)), "mixed")
    return "mixed"


def _of_value(value: Any) -> Kind:
    if isinstance(value, dict):
        return {key: _of_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [of_values(value)]
    if type(value) is int:
        return "int" if abs(value) <= EXACT_IN_FLOAT else "long" if -(2**63) <= value < 2**63 else "mixed"
    return _SCALARS[type(value)]


def of_values(values: Iterable[Any]) -> Kind:
    kind: Kind = "null"
    for value in values:
        kind = merge(kind, _of_value(value))
    return kind


def of_array(array: pa.Array) -> Kind:
    """The kind of what Arrow parsed. Raises ValueError where Arrow may have rounded a whole number."""
    kind, types = array.type, pa.types
    if types.is_struct(kind):
        return {field.name: of_array(child) for field, child in zip(kind, array.flatten(), strict=True)}
    if types.is_list(kind):
        return [of_array(array.flatten())]
    if types.is_integer(kind):
        return "int" if magnitude(array) <= EXACT_IN_FLOAT else "long"
    if types.is_floating(kind):
        if magnitude(array) >= EXACT_IN_FLOAT:
            raise ValueError("maybe rounded")
        return "float"
    # Arrow takes some strings for timestamps, but JSON says that they are strings.
    return "null" if types.is_null(kind) else "bool" if types.is_boolean(kind) else "string"


def arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, dict):  # Parquet cannot store a struct without fields.
        return pa.struct([(key, arrow_type(item)) for key, item in kind.items()]) if kind else pa.null()
    return pa.list_(arrow_type(kind[0])) if isinstance(kind, list) else _TYPES[kind]


def is_mixed(kind: Kind) -> bool:
    if isinstance(kind, str):
        return kind == "mixed"
    return any(map(is_mixed, kind.values() if isinstance(kind, dict) else kind))


def conformed(value: Any, kind: Kind) -> Any:
    """The value as Arrow can put it in a column of `arrow_type(kind)`."""
    if value is None or kind == {}:
        return None
    if isinstance(kind, dict):
        return {key: conformed(item, kind[key]) for key, item in value.items()}
    if isinstance(kind, list):
        return [conformed(item, kind[0]) for item in value]
    return json.dumps(value, ensure_ascii=False) if kind == "mixed" and not isinstance(value, str) else value
