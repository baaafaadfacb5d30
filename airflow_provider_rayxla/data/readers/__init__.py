"""Reading one source file as Arrow tables. Any change to the rows that a file gives needs a new `READER_VERSION`."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from airflow_provider_rayxla.data.read_options import FILE_FORMATS
from airflow_provider_rayxla.data.readers.delimited import read_delimited
from airflow_provider_rayxla.data.readers.json_lines import read_json
from airflow_provider_rayxla.data.readers.parquet import outline, read_parquet
from airflow_provider_rayxla.data.readers.plain import read_bytes, read_text
from airflow_provider_rayxla.data.readers.selection import FROM_FOLDER, select
from airflow_provider_rayxla.data.readers.source import Source, View
from airflow_provider_rayxla.data.refusals import Refusal
from airflow_provider_rayxla.data.schema.declared import with_nulls
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import DataError

__all__ = ["FROM_FOLDER", "View", "format_of", "outline_parquet", "read_file", "with_nulls"]

_READERS: dict[str, Callable[[Source], Iterator[pa.Table]]] = {
    "parquet": read_parquet,
    "csv": partial(read_delimited, default_delimiter=","),
    "tsv": partial(read_delimited, default_delimiter="\t"),
    "jsonl": read_json,
    "text": read_text,
    "bytes": read_bytes,
}
_EXTENSIONS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "txt": "text",
    "text": "text",
}
# No `format` would give the rows of these.
_UNREADABLE = {
    **dict.fromkeys(
        ("xlsx", "xlsm", "xlsb", "xltx", "xls"), "an Excel workbook, which is not read. Save it as CSV or Parquet"
    ),
    **dict.fromkeys(("ods", "numbers"), "a spreadsheet, which is not read. Save it as CSV or Parquet"),
    **dict.fromkeys(
        ("orc", "avro", "feather", "arrow", "h5"), "a table in a format that is not read. Save it as Parquet"
    ),
    **dict.fromkeys(("zip", "tar", "tgz", "7z"), "an archive. Unpack it, or pass format='bytes' to get it whole"),
    **dict.fromkeys(("zst", "xz", "bz2", "lz4"), "compressed in a way that is not read. Use gzip"),
}


def format_of(name: str) -> str:
    """Return the format that a file's extension stands for."""
    found = re.search(r"\.(\w+?)(\.gz|\.gzip)?$", name.lower())
    if found and found[1] in _UNREADABLE:
        raise DataError(f"{name}: this is {_UNREADABLE[found[1]]}.")
    if not found or found[1] not in _EXTENSIONS:
        known = ", ".join(FILE_FORMATS)
        raise DataError(f"{name}: its extension does not tell its format. Pass format=, one of {known}.")
    return _EXTENSIONS[found[1]]


def read_file(
    path: Path,
    name: str,
    format: str | None,
    options: Json,
    text: Collection[str] = (),
    *,
    absent_ok: bool = False,
    view: View | None = None,
) -> Iterator[pa.Table]:
    """Yield the rows of the local file `path`, in tables of bounded size that share one schema. None of them is empty.

    `name` is the source's own name, for the format, Hive columns and messages. `options` are as `check_read_options`
    returns them. Cells of the `text` columns stay text whatever they look like. With `absent_ok`, the options may name
    columns that the file lacks. The rows depend on nothing but these arguments and the file's bytes.
    """
    format = format or format_of(name)
    source = Source(path, name, options, text, absent_ok, view or View())
    tables: Iterator[pa.Table] = (table for table in _READERS[format](source) if len(table))
    try:
        for table in tables if format in ("text", "bytes") else select(source, format, tables):
            count = max(1, math.ceil(table.get_total_buffer_size() / (2 * source.block_bytes)))
            rows = math.ceil(len(table) / count)
            yield from (table.slice(start, rows) for start in range(0, len(table), rows))
    except Refusal as refusal:
        raise DataError(f"{name}, line {refusal.line}: {refusal}" if refusal.line else f"{name}: {refusal}") from None


def outline_parquet(name: str, options: Json, read_end: Callable[[int], bytes], view: View) -> pa.Table | None:
    """Return a few stand-in rows with the columns that `read_file` would give, from the Parquet footer alone.

    Return None if the footer does not tell enough. `read_end(n)` returns the file's last n bytes.
    """
    source = Source(Path(), name, options, view=view)
    try:
        return next(select(source, "parquet", [outline(source, read_end)]))
    except (Refusal, ValueError, OverflowError, OSError, pa.ArrowException):
        return None
