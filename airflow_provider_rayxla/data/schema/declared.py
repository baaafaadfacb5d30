"""The options `column_types`, `date_formats` and `null_values`, applied to columns that already have a type."""

import re
from contextlib import suppress
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.refusals import Refusal
from airflow_provider_rayxla.data.schema import conversions
from airflow_provider_rayxla.data.schema.text_columns import Note, TextColumn, ValueRefusal
from airflow_provider_rayxla.protocol.codec import Json

_PLAIN_NUMBER = re.compile(r"[-+]?(inf|(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?)", re.IGNORECASE)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def as_declared(name: str, values: pa.ChunkedArray, options: Json, note: Note) -> pa.Array:
    """Convert a column to the type or by the date format that the options declare for it."""
    column = TextColumn(name, {"decimal": ".", "thousands": "", **options, "null_values": []}, note)
    values = values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
    is_text = values.type in (pa.string(), pa.large_string())
    if (is_text and column.readings) or (column.format and not pa.types.is_temporal(values.type)):
        cells = values.cast(pa.string())
        column.observe(cells)
        column.settle(".")
        return column.convert(cells)
    if column.declared is None:
        return values
    convert = partial(conversions.cast, name=column.declared)
    try:
        return convert(values)
    except (ValueError, pa.ArrowException):
        value = conversions.first_refused(values.drop_null(), convert)
        raise ValueRefusal(name, value, f"is not {column.declared}. Check column_types in read_options.") from None


def parse_text(name: str, values: pa.Array, kind: pa.DataType, options: Json) -> pa.Array:
    """Parse text as numbers, booleans or times of the given type, or raise ValueError.

    If `options` has a date format for the column, that is tried first.
    """
    if not str(kind).startswith(("int", "uint", "float", "double", "bool", "date32", "timestamp")):
        return values.cast(kind)
    for formats in (options.get("date_formats", {}), dict[str, str]()):
        declared = {"column_types": {name: str(kind)}, "date_formats": formats}
        with suppress(Refusal):
            return as_declared(name, pa.chunked_array([values]), declared, print)
    raise ValueError(f"not {kind}")


@lru_cache(maxsize=1024)
def _null_marks(words: tuple[str, ...], kind: pa.DataType, decimal: str, date_format: str | None) -> pa.Array:
    """Return those `null_values` that are values of the type. "00" is a code and not zero, and "0" is not false."""
    marks = []
    for word in words:
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            word = word.replace(decimal, ".")
            fits = bool(_PLAIN_NUMBER.fullmatch(word))
        else:
            fits = word.lower() in ("true", "false") if pa.types.is_boolean(kind) else pa.types.is_temporal(kind)
        formats = {"": date_format} if date_format and pa.types.is_temporal(kind) else {}
        with suppress(ValueError, pa.ArrowException):
            if fits:
                marks += parse_text("", pa.array([word]), kind, {"date_formats": formats}).to_pylist()
    return pa.array(marks, kind) if marks else pa.nulls(0)


def nulled(name: str, values: pa.Array, options: Json) -> pa.Array:
    """Replace each value that `null_values` names by null. Numbers and times match by value: -999 matches -999.0."""
    words = tuple(word.strip() for word in options.get("null_values", ()))
    if not words or pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return values
    if pa.types.is_dictionary(values.type):
        whole = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        kept = nulled(name, whole.dictionary, options).drop_null()
        codes = pc.index_in(whole.dictionary, kept).take(whole.indices).cast(whole.indices.type)
        return pa.DictionaryArray.from_arrays(codes, kept, ordered=whole.type.ordered)
    if values.type in _TEXT:
        text = values.cast(pa.large_string())
        missing = pc.is_in(pc.utf8_trim_whitespace(text) if options.get("trim", True) else text, pa.array(words))
        return pc.if_else(missing, None, text).cast(values.type)
    marks = _null_marks(words, values.type, options.get("decimal", "."), options.get("date_formats", {}).get(name))
    return pc.if_else(pc.is_in(values, marks), pa.scalar(None, values.type), values) if len(marks) else values


def with_nulls(table: pa.Table, options: Json) -> pa.Table:
    """Apply `null_values` to every column of the table."""
    if not options.get("null_values"):
        return table
    columns = [nulled(name, values, options) for name, values in zip(table.column_names, table.columns, strict=True)]
    return pa.Table.from_arrays(columns, schema=table.schema)
