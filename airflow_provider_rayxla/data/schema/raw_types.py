"""The types of raw columns: describing a file's own, and converting its rows to those of a dataset or a model."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.schema.arrays import is_list
from airflow_provider_rayxla.data.schema.conversions import first_refused, magnitude
from airflow_provider_rayxla.data.schema.declared import nulled, parse_text
from airflow_provider_rayxla.data.schema.widening import check_digits_kept, wider_type
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import MOST_CATEGORIES, RawColumn
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT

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
        # Nulls are recorded only for the types in which a null changes the dtype that a transform gets.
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
    """Return a column for the values of two files. It is `mixed` if its types would hash equal values differently."""
    kind = wider_type(
        arrow_type(one), arrow_type(other), text_as_last_resort=True, across_files=True, exact=one.exact or other.exact
    )
    wider = _of_type(one.name, kind)
    kinds = {_hash_kind(arrow_type(column)) for column in (one, other, wider)}
    alike = all(c.is_text or (pa.types.is_integer(arrow_type(c)) and not c.exact) for c in (one, other))
    return replace(wider, mixed=len(kinds) > 1, moves_rows=len(kinds) > 1 and not alike)


def _hash_kind(kind: pa.DataType) -> str:
    """Name the group of types within which `sources/splits.py` gives equal values equal hashes."""
    types = pa.types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return "number"
    if types.is_timestamp(kind) or types.is_date(kind):
        return "time"
    if types.is_decimal(kind):
        return f"decimal with scale {kind.scale}"
    if is_list(kind):
        return f"list of {_hash_kind(kind.value_type)}"
    return str(kind).removeprefix("large_")


def _family(kind: pa.DataType) -> object:
    """Tell apart values that Arrow would silently cast into each other: numbers, local times and zoned times."""
    return (getattr(kind, "tz", None) is None) if pa.types.is_temporal(kind) else "not a time"


def _as_text(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_nested(values.type):
        return pa.array([item if item is None else json.dumps(item, default=str) for item in values.to_pylist()], kind)
    if pa.types.is_floating(values.type) and magnitude(values) <= EXACT_IN_FLOAT:
        # A column of long codes becomes floats if it has a null. Write those as integers, where Arrow would write
        # 1.2345678901e+10.
        whole = pc.equal(pc.floor(values), values)
        return pc.if_else(whole, values.cast(pa.int64(), safe=False).cast(kind), values.cast(kind))
    return values.cast(kind)


def _as_categories(values: pa.Array, column: RawColumn, kind: pa.DataType) -> pa.Array:
    values = _as_text(values, kind.value_type) if column.is_text else values.cast(kind.value_type)
    if column.categories is None:
        # Training's categories were not recorded. New category codes would be mistaken for those of training, so the
        # plain values are returned.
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
        return nulled(column.name, parse_text(column.name, values, kind, options), options)
    if pa.types.is_floating(values.type) and pa.types.is_integer(kind) and magnitude(values) > EXACT_IN_FLOAT:
        raise ValueError("its last digits are lost")
    if column.mixed:
        # A mixed column may be a float only because of other files, and then nobody has asked for its decimals to be
        # rounded.
        check_digits_kept(values, kind)
    # Casting through text lets a decimal type accept every number that it can hold, and fail rather than round.
    result = values.cast(pa.string() if pa.types.is_decimal(kind) else values.type).cast(kind)
    drops_part = pa.types.is_boolean(kind) or pa.types.is_date(kind)
    if _family(values.type) != _family(kind) or (drops_part and not result.cast(values.type).equals(values)):
        raise ValueError("another kind of value")
    return result


def _converted(values: pa.ChunkedArray, column: RawColumn, options: Json, *, lenient: bool) -> pa.Array:
    array = values.combine_chunks()
    # If an integer column had nulls in training, the transform got it as floats, so it can take fractions too.
    kinds = [arrow_type(column), pa.float64()] if column.null_form == "float" else [arrow_type(column)]
    for kind in kinds:
        convert = partial(_cast, column=column, kind=kind, options=options)
        with suppress(*_REFUSALS):
            return convert(array)
    if lenient:
        return array
    if column.mixed and "decimal" in str(array.type):
        way_out = (
            "Its files have different types. Choose one in read_options['column_types']: float64 to accept "
            "rounding, or string to keep every digit."
        )
    else:
        way_out = "Correct the value, or train with another type in read_options['column_types']."
    raise DataError(
        f"{repr(first_refused(array.drop_null(), convert))[:80]} in the column {column.name!r} does not fit its type, "
        f"which is {column.type} in the training data. {way_out}"
    )


def conform(table: pa.Table, raw: Iterable[RawColumn], options: Json, *, lenient: bool = False) -> pa.Table:
    """Give the table the column order and the types of `raw`. Columns that `raw` lacks come last, unchanged.

    With `lenient`, a column that cannot be converted is left as it is, instead of raising an error.
    """
    found = dict(zip(table.column_names, table.columns, strict=True))
    known = {}
    for column in (column for column in raw if column.name in found):
        values = found[column.name]
        fits = column.type == "null" or (values.type == arrow_type(column) and column.categories is None)
        known[column.name] = values if fits else _converted(values, column, options, lenient=lenient)
    return pa.table({**known, **found, **known})
