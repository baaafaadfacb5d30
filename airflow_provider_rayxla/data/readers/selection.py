"""The steps after parsing that all tabular formats share: Hive columns, the choice of columns, and declared types."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import pyarrow as pa

from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal
from airflow_provider_rayxla.data.schema.columns import among
from airflow_provider_rayxla.data.schema.declared import as_declared, nulled, with_nulls
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import did_you_mean, name_some

# The field metadata that marks a column which comes from a `key=value` folder and not from the file.
FROM_FOLDER = {b"from": b"folder"}

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# A leading zero usually marks a code, but not with two digits, since month=09 must have the same type as month=10.
_HIVE_NUMBER = re.compile(r"[0-9]{1,2}|-?[1-9][0-9]{0,17}")


def hive_columns(name: str, options: Json) -> dict[str, str | None]:
    """Return the columns that the `key=value` folders in a file's path give. If a key repeats, the deepest counts."""
    folders = name.split("/")[:-1] if options.get("hive_columns", True) else []
    pairs = (map(unquote, folder.partition("=")) for folder in folders)
    return {key: None if value in ("", _HIVE_NULL) else value for key, equals, value in pairs if key and equals}


def _check_names(source: Source, names: list[str]) -> None:
    chosen = source.options.get("columns")
    for option in ("columns", "column_types", "date_formats"):
        for name in source.options.get(option, ()):
            if name not in names and (chosen is None or name in chosen):
                near = did_you_mean(name, names) or f" It has {name_some(map(repr, names), 20)}."
                raise Refusal(f"read_options[{option!r}] names {name!r}, which is not a column.{near}")


def select(source: Source, format: str, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Add the Hive columns to a file's tables, and apply `columns`, `null_values` and the declared types."""
    options = source.options
    declared = dict.fromkeys([*options.get("column_types", ()), *options.get("date_formats", ())])
    # In JSON, a key may be absent from a whole file. A column that was asked for is then null.
    constants: Json = dict.fromkeys(options.get("columns", ()) if format == "jsonl" else ())
    for name, text in hive_columns(source.name, options).items():
        constants[name] = (
            int(text) if text and name not in (*declared, *source.text) and _HIVE_NUMBER.fullmatch(text) else text
        )
    for table in tables:
        own = set(table.column_names)
        for name, value in constants.items():
            if name not in own:
                table = table.append_column(name, pa.repeat(value, len(table)))
        if format != "jsonl" and not source.absent_ok:
            _check_names(source, table.column_names)
        table = table.select(among(options["columns"], table)) if "columns" in options else table
        table = with_nulls(table, options)
        typed = {
            name: nulled(name, as_declared(name, table[name], options, source.note), options)
            for name in among(declared, table)
            if not (format in ("csv", "tsv") and name in own)
        }
        if typed:
            table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | typed)
        fields = (field if field.name in own else field.with_metadata(FROM_FOLDER) for field in table.schema)
        yield pa.Table.from_arrays(table.columns, schema=pa.schema(fields)) if constants else table
