"""What all tabular formats share: Hive columns, declared types and the choice of columns."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.protocol.errors import did_you_mean, name_some
from airflow_provider_rayxla.rows.readers import conversions
from airflow_provider_rayxla.rows.readers.column_types import Column, Refusal
from airflow_provider_rayxla.rows.readers.source import Source

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Two digits may start with a zero: month=09 must have the type of month=10.
_HIVE_NUMBER = re.compile(r"[0-9]{1,2}|-?[1-9][0-9]{0,17}")


def _hive_values(source: Source) -> dict[str, pa.Scalar]:
    """The `key=value` folders of the file's full name. Of two with one key, the deeper wins."""
    declared = {*source.options.get("column_types", ()), *source.options.get("date_formats", ())}
    values = {}
    for folder in source.name.split("/")[:-1] if source.options.get("hive_columns", True) else ():
        key, equals, value = (unquote(part) for part in folder.partition("="))
        if key and equals:
            is_number = key not in declared and _HIVE_NUMBER.fullmatch(value)
            values[key] = pa.scalar(None if value in ("", _HIVE_NULL) else int(value) if is_number else value)
    return values


def _declared(source: Source, name: str, values: pa.ChunkedArray) -> pa.Array:
    """A column that came with a type, in the type that the options ask for."""
    column = Column(name, replace(source, options={"decimal": ".", "thousands": "", **source.options}))
    array = values.combine_chunks()
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    is_parsed = pa.types.is_temporal(array.type)
    if (is_text and not column.is_text) or (column.format and not is_parsed):
        array = pc.utf8_trim_whitespace(array.cast(pa.string()))
        array = pc.if_else(pc.equal(array, ""), pa.scalar(None, pa.string()), array)
        column.observe(array)
        column.settle(".")
        return column.convert(array)
    if column.declared is None or (column.declared == "timestamp" and pa.types.is_timestamp(array.type)):
        return array
    kind = conversions.arrow_type(column.declared)
    # Whoever asks for a float accepts its rounding.
    safe = not pa.types.is_floating(kind)
    try:
        return array.cast(kind, safe=safe)
    except pa.ArrowException:
        value = conversions.first_refused(array, lambda some: some.cast(kind, safe=safe))
        raise Refusal(name, value, f"is not {column.declared}. Check column_types in read_options.") from None


def _check_names(source: Source, names: list[str]) -> None:
    chosen = source.options.get("columns")
    for option in ("columns", "column_types", "date_formats"):
        for name in source.options.get(option, ()):
            if name not in names and (chosen is None or name in chosen):
                near = did_you_mean(name, names) or f" It has {name_some(map(repr, names), 20)}."
                raise source.error(f"read_options[{option!r}] names {name!r}, which is not a column.{near}")


def select(source: Source, format: str, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    options, hive = source.options, _hive_values(source)
    declared = dict.fromkeys([*options.get("column_types", ()), *options.get("date_formats", ())])
    for table in tables:
        own = table.column_names
        # In JSON a key may be absent from a whole file.
        absent = dict.fromkeys(options.get("columns", ()) if format == "jsonl" else (), pa.scalar(None))
        for name, value in (absent | hive).items():
            if name not in own:
                table = table.append_column(name, pa.repeat(value, len(table)))
        if format != "jsonl":
            _check_names(source, table.column_names)
        table = table.select(options["columns"]) if "columns" in options else table
        for name in declared:
            if name in table.column_names and not (format in ("csv", "tsv") and name in own):
                try:
                    table = table.set_column(table.column_names.index(name), name, _declared(source, name, table[name]))
                except Refusal as refusal:
                    raise source.error(str(refusal)) from None
        yield table
