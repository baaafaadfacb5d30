"""Raw rows: source files downloaded, read in their dataset's types, and split."""

import tempfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.readers import FROM_FOLDER, View, format_of, outline_parquet, read_file, with_nulls
from airflow_provider_rayxla.data.refusals import setting
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.sources import splits, stretches
from airflow_provider_rayxla.data.sources.times import rows_in, times_in
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import WHOLE, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.periods import Times
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import raw_columns

# The column with each row's position in its file, if that is asked for.
ROW_NUMBER = "rayxla.position"

_DOWNLOADS_AHEAD = 8
_FIXED_COLUMNS = {
    "bytes": [RawColumn("path", "string"), RawColumn("bytes", "binary")],
    "text": [RawColumn("text", "string")],
}

Pieces = Iterator[tuple[str, pa.Table]]
Assigned = Iterator[tuple[pa.Table, splits.Places]]


def format_in(recipe: Recipe, file: SourceFile) -> str:
    return "parquet" if file.table else file.format or recipe.reading.format or format_of(file.name)


class RawReader:
    def __init__(self, storage: Storage, recipe: Recipe) -> None:
        self.storage, self.recipe = storage, recipe

    def format(self, file: SourceFile) -> str:
        return format_in(self.recipe, file)

    def known_columns(self, file: SourceFile) -> list[RawColumn] | None:
        """Return what `survey` would find, if the format or a Parquet footer tells it without a download."""
        if self.format(file) != "parquet":
            return _FIXED_COLUMNS.get(self.format(file))
        if not file.size or (file.table and file.table.deleted_uri):
            return None
        table = outline_parquet(file.name, self._options(file), stretches.end_of(self.storage, file), self._view(file))
        return None if table is None else raw_types.describe(table)

    def times(self, files: Sequence[SourceFile], column: str) -> dict[str, Times]:
        return {
            file.id: sum((times_in(table, column, file.name) for table in self._read(file, path, [])), Times())
            for file, path in self._downloaded(files)
        }

    def survey(self, files: Sequence[SourceFile]) -> dict[str, list[RawColumn]]:
        """Return, by file id, the columns that each file has when it is read on its own."""
        return {
            file.id: raw_columns.combine(map(raw_types.describe, self._read(file, path, [])), raw_types.widen)
            for file, path in self._downloaded(files)
        }

    def files(
        self, files: Sequence[SourceFile], raw: list[RawColumn], *, numbered: bool = False
    ) -> Iterator[tuple[SourceFile, Pieces]]:
        """Yield each file with its rows by split. Consume the rows before the next file, which deletes the download."""
        text, splitting = [column.name for column in raw if column.is_text], self.recipe.splitting
        mixed = splitting.mixed if self.recipe.contract else raw_columns.mixed_in(raw, splitting)
        for file, path in self._downloaded(files):
            yield file, self._conformed(file, self._pieces(file, path, text, mixed, numbered), raw)

    def _downloaded(self, files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, Path]]:
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder, ThreadPoolExecutor(_DOWNLOADS_AHEAD) as pool:
            coming: deque[Future[None]] = deque()
            for index, file in enumerate(files):
                for ahead in range(index + len(coming), min(len(files), index + _DOWNLOADS_AHEAD)):
                    coming.append(pool.submit(stretches.fetch, self.storage, files[ahead], Path(folder, str(ahead))))
                coming.popleft().result()
                yield file, Path(folder, str(index))
                Path(folder, str(index)).unlink()

    def _options(self, file: SourceFile) -> Json:
        options = self.recipe.reading.read_options
        if file.format:  # A DataFrame or records, to which no option about files applies.
            options = {key: value for key, value in options.items() if key == "null_values"}
        return {**options, "hive_columns": False} if file.table else options

    def _view(self, file: SourceFile) -> View:
        groups = file.row_groups if isinstance(file, stretches.Stretch) else None
        if (own := file.table) is None:
            return View(groups)
        schema = next(table.schema for table in self.recipe.reading.tables if table.schema_key == own.schema_key)
        deleted = np.frombuffer(zlib.decompress(self.storage.read(own.deleted_uri)), "<i8") if own.deleted_uri else None
        return View(groups, columns.decode_schema(schema), own.constants, deleted, own.condition)

    def _read(self, file: SourceFile, path: Path, text: list[str]) -> Iterator[pa.Table]:
        how = self.format(file), self._options(file), text
        # The cache identifies a local file by `place`, a part of its path. The `path` column must show no more than
        # that, or cached rows would be wrong after the folder is moved.
        name = f"./{file.place}" if file.place and self.format(file) == "bytes" else file.name
        return read_file(path, name, *how, absent_ok=self.recipe.predicting, view=self._view(file))

    def _pieces(self, file: SourceFile, path: Path, text: list[str], mixed: list[str], numbered: bool) -> Pieces:
        shares, count = self.recipe.splitting.splits, 0

        def with_numbers(table: pa.Table) -> pa.Table:
            nonlocal count
            count += len(table)
            return table.append_column(ROW_NUMBER, [np.arange(count - len(table), count)]) if numbered else table

        if not shares:
            tables: Iterator[pa.Table] = map(with_numbers, self._read(file, path, text))
            tables = (rows_in(table, file.period, file.name) for table in tables) if file.period else tables
            yield from ((WHOLE, table) for table in tables if len(table))
            return
        # A row's split is computed from the types that its file has on its own. So it does not change when another file
        # later turns a column into text.
        own = self._read(file, path, [])
        if (first := next(own, None)) is None:
            return
        assigned: Assigned = ((table, self._assign(file, table, mixed)) for table in chain([first], own))
        if any(column.name in text and not column.is_text for column in raw_types.describe(first.slice(0, 1))):
            assigned = _paired(self._read(file, path, text), np.concatenate([places for _, places in assigned]))
            if keys := [name for name in self.recipe.splitting.split_hash_by if name in mixed and name in text]:
                assigned = self._checked(file, assigned, keys, mixed)
        for table, places in assigned:
            divided = splits.divide(with_numbers(table), shares, places)
            yield from ((split, rows) for split, rows in divided.items() if len(rows))

    def _checked(self, file: SourceFile, assigned: Assigned, keys: list[str], mixed: list[str]) -> Assigned:
        """Refuse a file whose `keys` would fall into other splits if they came from a file that has them as text."""
        for table, places in assigned:
            as_text = raw_types.conform(table, [RawColumn(name, "string") for name in keys], {})
            if (moved := np.flatnonzero(self._assign(file, as_text, mixed) != places)).size:
                (row,) = as_text.select(keys).slice(moved[0], 1).to_pylist()
                raise DataError(
                    f"{file.name}: split_hash_by cannot keep {row} in one split, as other files have it as text, and "
                    "this one does not. If a word for a missing value makes those text, name it in "
                    f"read_options['null_values']. Else set {setting(column_types=dict.fromkeys(keys, 'string'))}."
                )
            yield table, places

    def _assign(self, file: SourceFile, table: pa.Table, mixed: list[str]) -> splits.Places:
        splitting = self.recipe.splitting
        if splitting.by_content and self.format(file) == "bytes" and file.place:
            table = table.set_column(0, "path", [[file.place]]) if splitting.split_hash_by else table.select(["bytes"])
        elif splitting.by_content and not splitting.split_hash_by:
            table = table.select([field.name for field in table.schema if field.metadata != FROM_FOLDER])
        shares, keys = splitting.splits or {}, splitting.split_hash_by
        return splits.assign(table, shares, keys, typed_text=splitting.by_content, mixed=mixed)

    def _conformed(self, file: SourceFile, pieces: Pieces, raw: list[RawColumn]) -> Pieces:
        lenient = self.recipe.contract is not None and not self.recipe.contract.complete
        for split, table in pieces:
            # These are the model's own null values. They are applied after splitting, so that rows stay in the splits
            # that the dataset gave them.
            table = with_nulls(table, {"null_values": self.recipe.null_values})
            try:
                table = raw_types.conform(table, raw, self.recipe.reading.read_options, lenient=lenient)
            except DataError as error:
                raise DataError(f"{file.name}: {error.message}") from None
            yield split, table


def _paired(tables: Iterator[pa.Table], places: splits.Places) -> Assigned:
    """Pair each table with its share of `places`, which has the splits of all the file's rows."""
    for table in tables:
        yield table, places[: len(table)]
        places = places[len(table) :]
