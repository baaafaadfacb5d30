"""What all tabular formats share: Hive columns, `null_values`, declared types and the choice of columns."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.readers import conversions
from airflow_provider_rayxla.data.readers.column_types import Column, ValueRefusal
from airflow_provider_rayxla.data.readers.source import Refusal, Source
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import did_you_mean, name_some

# The metadata of a field that a folder gave.
FROM_FOLDER = {b"from": b"folder"}

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Two digits may start with a zero: month=09 must have the type of month=10.
_HIVE_NUMBER = re.compile(r"[0-9]{1,2}|-?[1-9][0-9]{0,17}")
_PLAIN_NUMBER = re.compile(r"[-+]?(inf|(0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?)", re.IGNORECASE)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def hive_columns(name: str, options: Json) -> dict[str, str | None]:
    """The columns that the `key=value` folders of a file's full name give. Of two with one key, the deeper wins."""
    folders = name.split("/")[:-1] if options.get("hive_columns", True) else []
    pairs = (map(unquote, folder.partition("=")) for folder in folders)
    return {key: None if value in ("", _HIVE_NULL) else value for key, equals, value in pairs if key and equals}


def _declared(source: Source, name: str, values: pa.ChunkedArray) -> pa.Array:
    """A column that came with a type, in the type that the options ask for."""
    options = {"decimal": ".", "thousands": "", **source.options, "null_values": []}
    column = Column(name, replace(source, options=options))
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
    """Text as numbers, flags or times of a given type, or a ValueError. The column's format in `options` goes first."""
    if not str(kind).startswith(("int", "uint", "float", "double", "bool", "date32", "timestamp")):
        return values.cast(kind)
    for formats in (options.get("date_formats", {}), dict[str, str]()):
        source = Source(Path(), "", {"column_types": {name: str(kind)}, "date_formats": formats})
        with suppress(Refusal):
            return _declared(source, name, pa.chunked_array([values]))
    raise ValueError(f"not {kind}")


@lru_cache(maxsize=1024)
def _null_marks(words: tuple[str, ...], kind: pa.DataType, decimal: str, date_format: str | None) -> pa.Array:
    """Those of `null_values` that are values of a type. "00" is a code and not zero, and "0" is not false."""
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
    """The values, with null for each that `null_values` names. Numbers and times match by value, as -999.0 does."""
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
    """The table with `null_values` applied to every column."""
    if not options.get("null_values"):
        return table
    columns = [nulled(name, values, options) for name, values in zip(table.column_names, table.columns, strict=True)]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _check_names(source: Source, names: list[str]) -> None:
    chosen = source.options.get("columns")
    for option in ("columns", "column_types", "date_formats"):
        for name in source.options.get(option, ()):
            if name not in names and (chosen is None or name in chosen):
                near = did_you_mean(name, names) or f" It has {name_some(map(repr, names), 20)}."
                raise Refusal(f"read_options[{option!r}] names {name!r}, which is not a column.{near}")


def select(source: Source, format: str, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    options = source.options
    declared = dict.fromkeys([*options.get("column_types", ()), *options.get("date_formats", ())])
    # In JSON a key may be absent from a whole file.
    constants: Json = dict.fromkeys(options.get("columns", ()) if format == "jsonl" else ())
    for name, text in hive_columns(source.name, options).items():
        constants[name] = (
            int(text) if text and name not in (*declared, *source.text) and _HIVE_NUMBER.fullmatch(text) else text
        )
    for table in tables:
        own = table.column_names
        for name, value in constants.items():
            if name not in own:
                table = table.append_column(name, pa.repeat(value, len(table)))
        if format != "jsonl" and not source.absent_ok:
            _check_names(source, table.column_names)
        table = (
            table.select([n for n in options["columns"] if n in table.column_names]) if "columns" in options else table
        )
        table = with_nulls(table, options)
        for name in declared:
            if name in table.column_names and not (format in ("csv", "tsv") and name in own):
                values = nulled(name, _declared(source, name, table[name]), options)
                table = table.set_column(table.column_names.index(name), name, values)
        fields = (field if field.name in own else field.with_metadata(FROM_FOLDER) for field in table.schema)
        yield pa.Table.from_arrays(table.columns, schema=pa.schema(fields)) if constants else table
