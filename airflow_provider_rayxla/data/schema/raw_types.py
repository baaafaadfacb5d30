"""The types of raw columns: finding a file's own, and giving rows those of their dataset or of a model's training."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data import readers
from airflow_provider_rayxla.data.readers.conversions import EXACT_IN_FLOAT, first_refused, magnitude
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.schema.arrays import is_number
from airflow_provider_rayxla.data.sources import splits
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import MOST_CATEGORIES, RawColumn
from airflow_provider_rayxla.protocol.errors import DataError

_REFUSALS = (pa.ArrowException, ValueError)


@cache
def _arrow_type(name: str, encoded: str | None) -> pa.DataType:
    return columns.decode_schema(encoded).field(0).type if encoded else pa.type_for_alias(name)


def arrow_type(column: RawColumn) -> pa.DataType:
    return _arrow_type(column.type, column.encoded)


def _of_type(name: str, kind: pa.DataType) -> RawColumn:
    with suppress(ValueError):
        if pa.type_for_alias(str(kind)) == kind:
            return RawColumn(name, str(kind))
    return RawColumn(name, str(kind), columns.encode_schema(pa.schema([("", kind)])))


def describe(table: pa.Table) -> list[RawColumn]:
    found = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        # Only in these types does a null change what a transform gets.
        counts = any(test(values.type) for test in (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null))
        column = replace(_of_type(name, values.type), nulls=counts and values.null_count > 0)
        if pa.types.is_integer(values.type):
            column = replace(column, exact=magnitude(values) > EXACT_IN_FLOAT)
        elif pa.types.is_timestamp(values.type) and values.type.unit == "us":
            column = replace(column, exact=magnitude(values.cast(pa.int64())) >= 2**63 // 1000)
        elif pa.types.is_dictionary(values.type) and column.is_text:
            words = values.combine_chunks().dictionary
            column = replace(column, categories=words.to_pylist() if len(words) <= MOST_CATEGORIES else None)
        found.append(column)
    return found


def widen(one: RawColumn, other: RawColumn) -> RawColumn:
    """The column for the values of both, which is mixed unless equal values of the two hash alike."""
    wider = _wider(one, other)
    kinds = {splits.hash_kind(arrow_type(column)) for column in (one, other, wider)}
    return replace(wider, mixed=len(kinds) > 1)


def _wider(one: RawColumn, other: RawColumn) -> RawColumn:
    """A type for the values of both. Where no other will do it is text, as it would be in a single CSV file."""
    kinds = [arrow_type(one), arrow_type(other)]
    if not all(map(pa.types.is_dictionary, kinds)):
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    if any(map(is_number, kinds)):
        kinds = [pa.int8() if pa.types.is_boolean(kind) else kind for kind in kinds]
    if len({zone for kind in kinds if (zone := getattr(kind, "tz", None))}) > 1:
        kinds = [pa.timestamp(kind.unit, "UTC") for kind in kinds]
    if all(map(pa.types.is_timestamp, kinds)) and (one.exact or other.exact):
        kinds = [pa.timestamp("us", kind.tz) for kind in kinds]
    rounds = any(column.exact for column in (one, other)) and any(map(pa.types.is_floating, kinds))
    with suppress(pa.ArrowException):
        if not rounds:
            return _of_type(one.name, columns.common_type(*kinds))
    return RawColumn(one.name, "string")


def _family(kind: pa.DataType) -> object:
    """Arrow would take a number for a time, and a local time for UTC."""
    return (getattr(kind, "tz", None) is None) if pa.types.is_temporal(kind) else "not a time"


def _as_text(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_nested(values.type):
        return pa.array([item if item is None else json.dumps(item, default=str) for item in values.to_pylist()], kind)
    if pa.types.is_floating(values.type) and magnitude(values) <= EXACT_IN_FLOAT:
        # Arrow would write a long code, which a null beside it has made a float, as 1.2345678901e+10.
        whole = pc.equal(pc.floor(values), values)
        return pc.if_else(whole, values.cast(pa.int64(), safe=False).cast(kind), values.cast(kind))
    return values.cast(kind)


def _as_categories(values: pa.Array, column: RawColumn, kind: pa.DataType) -> pa.Array:
    values = _as_text(values, kind.value_type) if column.is_text else values.cast(kind.value_type)
    if column.categories is None:
        # Codes that were made up here would pass for those of training.
        return values
    words = pa.concat_arrays([pa.array(column.categories, values.type), values.drop_null()]).unique()
    return pa.DictionaryArray.from_arrays(pc.index_in(values, words), words, ordered=kind.ordered)


def _cast(values: pa.Array, column: RawColumn, kind: pa.DataType, options: Json) -> pa.Array:
    if values.null_count == len(values) and column.categories is None:
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(values.type) and pa.types.is_dictionary(kind) and column.categories is None:
        return values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if pa.types.is_dictionary(kind):
        return _as_categories(values, column, kind)
    if column.is_text:
        return _as_text(values, kind)
    if values.type in (pa.string(), pa.large_string()):
        return readers.nulled(column.name, readers.parse_text(column.name, values, kind, options), options)
    if pa.types.is_floating(values.type) and pa.types.is_integer(kind) and magnitude(values) > EXACT_IN_FLOAT:
        raise ValueError("its last digits are lost")
    # By way of text, a decimal takes any number that it can hold, and rounds none.
    result = values.cast(pa.string() if pa.types.is_decimal(kind) else values.type).cast(kind)
    drops_part = pa.types.is_boolean(kind) or pa.types.is_date(kind)
    if _family(values.type) != _family(kind) or (drops_part and not result.cast(values.type).equals(values)):
        raise ValueError("another kind of value")
    return result


def _converted(values: pa.ChunkedArray, column: RawColumn, options: Json, *, lenient: bool) -> pa.Array:
    array = values.combine_chunks()
    # Where the transform has always seen floats, a fraction is nothing new to it.
    for kind in (arrow_type(column), *[pa.float64()] * (column.null_form == "float")):
        convert = partial(_cast, column=column, kind=kind, options=options)
        with suppress(*_REFUSALS):
            return convert(array)
    if lenient:
        return array
    raise DataError(
        f"{repr(first_refused(array.drop_null(), convert))[:80]} in the column {column.name!r} does not fit its type, "
        f"which is {column.type} in the training data. Correct the value, or train with another type in "
        "read_options['column_types']."
    )


def conform(table: pa.Table, raw: Iterable[RawColumn], options: Json, *, lenient: bool = False) -> pa.Table:
    """The table's columns in the order and the types of `raw`, and then its others. `lenient` leaves a misfit be."""
    found = dict(zip(table.column_names, table.columns, strict=True))
    known = {}
    for column in (column for column in raw if column.name in found):
        values = found[column.name]
        fits = column.type == "null" or (values.type == arrow_type(column) and column.categories is None)
        known[column.name] = values if fits else _converted(values, column, options, lenient=lenient)
    return pa.table({**known, **found, **known})
