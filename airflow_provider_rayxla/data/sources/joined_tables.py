"""Reading the whole table of a join into memory, and reading only its new files the next time."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import READER_VERSION, Listing, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.joins import MOST_TABLE_BYTES, Join, too_large
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets import raw_columns


@dataclass(frozen=True)
class Contents:
    """Which rows of a `JoinedTable` are whose. The dicts are by file id."""

    columns: list[RawColumn]
    # The start and the end of each file's rows.
    rows: dict[str, list[int]]
    # Each file's own columns, as an index into `layouts`.
    own: dict[str, int]
    layouts: list[list[RawColumn]]
    reader: int = READER_VERSION


@dataclass(frozen=True)
class JoinedTable:
    rows: pa.Table
    contents: Contents

    def encode(self) -> bytes:
        sink, rows = pa.BufferOutputStream(), self.rows
        schema = rows.schema.with_metadata({"contents": json.dumps(to_json(self.contents))})
        with pa.ipc.new_stream(sink, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(rows)
        return bytes(sink.getvalue().to_pybytes())

    @classmethod
    def decode(cls, data: bytes) -> "JoinedTable | None":
        """None if the data is damaged, or its files were read by other rules."""
        with suppress(pa.ArrowException, OSError):
            rows = pa.ipc.open_stream(data).read_all()
            contents = from_json(Contents, json.loads(rows.schema.metadata[b"contents"]))
            return cls(rows.replace_schema_metadata(), contents) if contents.reader == READER_VERSION else None
        return None


def text_columns(join: Join, position: int, trained: list[RawColumn]) -> list[str]:
    """The table's columns that were text in a model's training, which today's values alone may not show."""
    text = {column.name: column for column in trained if column.is_text}
    values = [name.removeprefix(join.prefix) for name, column in text.items() if column.join == position]
    return sorted({*values, *(theirs for own, theirs in join.on if own in text)})


def read_table(
    storage: Storage, join: Join, listing: Listing, text: Collection[str], earlier: JoinedTable | None = None
) -> JoinedTable:
    """The columns in `text` are read as text. The rows of files that `earlier` has are taken from it."""
    reader, known = (
        RawReader(storage, Recipe(listing.reading)),
        earlier.contents if earlier else Contents([], {}, {}, []),
    )
    own = {id: known.layouts[at] for id, at in known.own.items()}
    new = [file for file in listing.files if file.id not in own]
    own |= {
        f.id: found for f, found in zip(new, in_parallel(reader.known_columns, new), strict=True) if found is not None
    }
    own |= reader.survey([file for file in new if file.id not in own])
    own = {file.id: own[file.id] for file in listing.files}
    merged = raw_columns.merge(own.values(), [], raw_types.widen)
    merged = [RawColumn(c.name, "string") if c.name in text and not c.is_text else c for c in merged]
    by_file: dict[str, list[pa.Table]] = {}
    if earlier and [(c.name, c.type) for c in known.columns] == [(c.name, c.type) for c in merged]:
        by_file = {id: [earlier.rows[start:end]] for id, (start, end) in known.rows.items() if id in own}
    size = sum(table.nbytes for tables in by_file.values() for table in tables)
    for file, pieces in reader.files([file for file in listing.files if file.id not in by_file], merged):
        by_file[file.id] = []
        for _, table in pieces:
            if (size := size + table.nbytes) > MOST_TABLE_BYTES:
                raise too_large(join)
            by_file[file.id].append(_complete(reader, file, table, merged))
    return _assembled(join, merged, own, by_file)


def _complete(reader: RawReader, file: SourceFile, table: pa.Table, merged: list[RawColumn]) -> pa.Table:
    absent = [column.name for column in merged if column.name not in table.column_names]
    if absent and reader.format(file) != "jsonl":
        raise DataError(
            f"{file.name} lacks the column {absent[0]!r}, which other files of its joined table have. Name the columns "
            "that are needed in the join's read_options['columns']."
        )
    return columns.without_dictionaries(table)


def _assembled(
    join: Join, merged: list[RawColumn], own: dict[str, list[RawColumn]], by_file: dict[str, list[pa.Table]]
) -> JoinedTable:
    places, end = {}, 0
    for id in own:
        start, end = end, end + sum(map(len, by_file[id]))
        places[id] = [start, end]
    if not end:
        raise DataError(f"The joined table {join} has no rows.")
    rows = columns.concatenate([(str(join), table) for id in own for table in by_file[id]], optional_columns=True)
    layouts = {repr(found): found for found in own.values()}
    numbers = {text: at for at, text in enumerate(layouts)}
    contents = Contents(merged, places, {id: numbers[repr(found)] for id, found in own.items()}, list(layouts.values()))
    return JoinedTable(rows.select([column.name for column in merged]).combine_chunks(), contents)


def added_columns(join: Join, position: int, table: JoinedTable) -> list[RawColumn]:
    """The raw columns that the join adds. Any may be null, since any row may find no match."""
    keys = {theirs for _, theirs in join.pairs}
    return [
        replace(column, name=join.prefix + column.name, nulls=True, join=position, mixed=False, moves_rows=False)
        for column in table.contents.columns
        if column.name not in keys
    ]
