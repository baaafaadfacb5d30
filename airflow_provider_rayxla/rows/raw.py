"""Raw rows: source files downloaded, read in their dataset's types, and split."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import WHOLE, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.rows import raw_types, splits
from airflow_provider_rayxla.rows.readers import FROM_FOLDER, format_of, outline_parquet, read_file
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import raw_columns, sources

_DOWNLOADS_AHEAD = 8
_FIXED_COLUMNS = {
    "bytes": [RawColumn("path", "string"), RawColumn("bytes", "binary")],
    "text": [RawColumn("text", "string")],
}

Pieces = Iterator[tuple[str, pa.Table]]


class RawReader:
    def __init__(self, storage: Storage, recipe: Recipe) -> None:
        self.storage, self.recipe = storage, recipe

    def format(self, file: SourceFile) -> str:
        return file.format or self.recipe.reading.format or format_of(file.name)

    def known_columns(self, file: SourceFile) -> list[RawColumn] | None:
        """What `survey` would find, if the format or a Parquet footer tells it without a download."""
        if self.format(file) != "parquet":
            return _FIXED_COLUMNS.get(self.format(file))
        read_end = partial(
            sources.storage_of(self.storage, file).read_end, file.uri, etag=None if file.uploaded else file.version
        )
        table = outline_parquet(file.name, self._options(file), read_end) if file.size else None
        return None if table is None else raw_types.describe(table)

    def survey(self, files: Sequence[SourceFile]) -> dict[str, list[RawColumn]]:
        """By id, the columns that each file has when it is read on its own."""
        return {
            file.id: raw_columns.combine(map(raw_types.describe, self._read(file, path, [])), raw_types.widen)
            for file, path in self._downloaded(files)
        }

    def files(self, files: Sequence[SourceFile], raw: list[RawColumn]) -> Iterator[tuple[SourceFile, Pieces]]:
        """Each file with its rows by split, which must be read before the next file is asked for."""
        for file, path in self._downloaded(files):
            yield file, self._conformed(file, self._pieces(file, path, [c.name for c in raw if c.is_text]), raw)

    def _downloaded(self, files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, Path]]:
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder, ThreadPoolExecutor(_DOWNLOADS_AHEAD) as pool:
            coming: deque[Future[None]] = deque()
            for index, file in enumerate(files):
                for ahead in range(index + len(coming), min(len(files), index + _DOWNLOADS_AHEAD)):
                    coming.append(pool.submit(sources.fetch, self.storage, files[ahead], Path(folder, str(ahead))))
                coming.popleft().result()
                yield file, Path(folder, str(index))
                Path(folder, str(index)).unlink()

    def _options(self, file: SourceFile) -> Json:
        return {} if file.format else self.recipe.reading.read_options

    def _read(self, file: SourceFile, path: Path, text: list[str]) -> Iterator[pa.Table]:
        return read_file(
            path, file.name, self.format(file), self._options(file), text, absent_ok=self.recipe.predicting
        )

    def _pieces(self, file: SourceFile, path: Path, text: list[str]) -> Pieces:
        shares = self.recipe.splitting.splits
        if not shares:
            yield from ((WHOLE, table) for table in self._read(file, path, text))
            return
        # A row's split goes by its own file's types, so that it stays when another file makes a column text.
        own = self._read(file, path, [])
        if (first := next(own, None)) is None:
            return
        assigned: Iterator[tuple[pa.Table, splits.Places]] = (
            (table, self._assign(file, table)) for table in chain([first], own)
        )
        if any(column.name in text and not column.is_text for column in raw_types.describe(first.slice(0, 1))):
            assigned = _paired(self._read(file, path, text), np.concatenate([places for _, places in assigned]))
        for table, places in assigned:
            yield from ((split, rows) for split, rows in splits.divide(table, shares, places).items() if len(rows))

    def _assign(self, file: SourceFile, table: pa.Table) -> splits.Places:
        splitting = self.recipe.splitting
        if splitting.by_content and self.format(file) == "bytes" and file.place:
            table = table.set_column(0, "path", [[file.place]]) if splitting.split_hash_by else table.select(["bytes"])
        elif splitting.by_content and not splitting.split_hash_by:
            table = table.select([field.name for field in table.schema if field.metadata != FROM_FOLDER])
        return splits.assign(table, splitting.splits or {}, splitting.split_hash_by, typed_text=splitting.by_content)

    def _conformed(self, file: SourceFile, pieces: Pieces, raw: list[RawColumn]) -> Pieces:
        lenient = self.recipe.contract is not None and not self.recipe.contract.complete
        for split, table in pieces:
            if self.recipe.predicting and file.format:
                table = raw_types.with_nulls(table, self.recipe.reading.read_options)
            try:
                table = raw_types.conform(table, raw, self.recipe.reading.read_options, lenient=lenient)
            except DataError as error:
                raise DataError(f"{file.name}: {error.message}") from None
            yield split, table


def _paired(tables: Iterator[pa.Table], places: splits.Places) -> Iterator[tuple[pa.Table, splits.Places]]:
    for table in tables:
        yield table, places[: len(table)]
        places = places[len(table) :]
