"""Raw rows: source files downloaded, read, put in one column order and split."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.dataset import WHOLE, Recipe, SourceFile
from airflow_provider_rayxla.rows.readers import read_file
from airflow_provider_rayxla.rows.splits import split_rows
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets import sources
from airflow_provider_rayxla.store.root import Store

_DOWNLOADS_AHEAD = 8


class RawReader:
    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.recipe = store, recipe
        self._orders: dict[frozenset[str], list[str]] = {}

    def files(self, files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, Iterator[pa.Table]]]:
        """Each file with its tables, which must be read before the next file is asked for."""
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder, ThreadPoolExecutor(_DOWNLOADS_AHEAD) as pool:
            coming: deque[Future[None]] = deque()
            for index, file in enumerate(files):
                for ahead in range(index + len(coming), min(len(files), index + _DOWNLOADS_AHEAD)):
                    coming.append(
                        pool.submit(sources.fetch, self.store.storage, files[ahead], Path(folder, str(ahead)))
                    )
                coming.popleft().result()
                yield file, self._tables(file, Path(folder, str(index)))
                Path(folder, str(index)).unlink()

    def _tables(self, file: SourceFile, path: Path) -> Iterator[pa.Table]:
        reading = self.recipe.reading
        options = {} if file.format else reading.read_options
        for table in read_file(path, file.name, file.format or reading.format, options):
            if len(table):
                yield table.select(self._order(table.column_names))

    def _order(self, names: list[str]) -> list[str]:
        """The order in which this recipe first met these columns, so that code which goes by position sees no other."""
        key = frozenset(names)
        if key not in self._orders:
            # Not the state's: a refit must not change the order, and the fit itself comes before any state.
            recipe_key = keys.recipe_key(self.store, self.recipe.with_state(None))
            uri = self.store.uri("index", "columns", f"{digest([recipe_key, sorted(names)])}.json")
            first = None if self.store.create(uri, "columns", {"order": names}) else self.store.read(uri, "columns")
            self._orders[key] = first["order"] if first else names
        return self._orders[key]

    def split(self, table: pa.Table) -> dict[str, pa.Table]:
        splitting = self.recipe.splitting
        pieces = split_rows(table, splitting.splits, splitting.split_hash_by) if splitting.splits else {WHOLE: table}
        return {split: piece for split, piece in pieces.items() if len(piece)}
