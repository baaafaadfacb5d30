"""Reading a rank's rows from the node's shards, and cutting them into batches of columns."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.cluster.feed import weights
from airflow_provider_rayxla.cluster.feed.order import Source, Stretch
from airflow_provider_rayxla.cluster.feed.permutation import Indices
from airflow_provider_rayxla.cluster.feed.shard_cache import OpenShard, ShardCache
from airflow_provider_rayxla.data.prepare.collate_columns import for_collate
from airflow_provider_rayxla.data.schema.arrays import to_arrow
from airflow_provider_rayxla.protocol.dataset import CARRIED, Shard
from airflow_provider_rayxla.store.backends.storage import in_parallel

Columns = dict[str, NDArray[Any]]

# Rows are gathered for many batches at once, so that the cost per shard and column is spread over them.
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 1 << 17
_DOWNLOADS = 4


def _take(name: str, column: NDArray[Any] | pa.Array, places: Indices, form: str | None) -> NDArray[Any]:
    if not isinstance(column, np.ndarray):
        return for_collate(name, column.take(places), form)
    taken = column.take(places, axis=0)
    # This shard has no null in the column. If another shard has, both must give the same representation.
    return taken if form is None or taken.dtype.kind == "f" else for_collate(name, to_arrow(taken), form)


def _gather(
    shards: list[OpenShard], parts: list[tuple[int, Indices]], back: Indices | None, forms: Mapping[str, str]
) -> Columns:
    """Copies, never views: a batch may be changed in place, and the shard is read-only."""
    columns = {}
    for name in (name for name in shards[parts[0][0]].columns if not name.startswith(CARRIED)):
        taken = [_take(name, shards[owner].columns[name], places, forms.get(name)) for owner, places in parts]
        columns[name] = (
            np.require(taken[0], requirements="W") if back is None else np.concatenate(taken).take(back, axis=0)
        )
    return columns


def _by_owner(owners: Indices, places: Indices, sources: int) -> tuple[list[tuple[int, Indices]], Indices | None]:
    """The row indices grouped by source, and the permutation that puts the rows back in the requested order."""
    if sources == 1:
        return [(0, places)], None
    # NumPy sorts 16-bit numbers in linear time.
    grouped = np.argsort(owners.astype(np.uint16) if sources <= 1 << 16 else owners, kind="stable")
    counts = np.bincount(owners)
    present = np.flatnonzero(counts)
    back = np.empty_like(grouped)
    back[grouped] = np.arange(len(grouped))
    return list(zip(present.tolist(), np.split(places[grouped], np.cumsum(counts[present])[:-1]), strict=True)), back


class Reader:
    """Reads rows from shards. `forms` says how each column with nulls is represented."""

    def __init__(self, cache: ShardCache, shards: Sequence[Shard]) -> None:
        self.cache, self.shards = cache, shards
        self.forms: Mapping[str, str] = {}
        size = max(1, sum(shard.decoded_size for shard in shards))
        self._chunk = min(_CHUNK_ROWS, max(1, _CHUNK_BYTES * sum(shard.rows for shard in shards) // size))

    def fetch_soon(self) -> None:
        """Start to bring every shard to the node. An error shows when the rows are read."""

        def fetch() -> None:
            with suppress(Exception):
                in_parallel(lambda shard: bool(self.cache.open(shard)), self.shards, _DOWNLOADS)

        threading.Thread(target=fetch, daemon=True, name="rayxla-shards").start()

    def pick(self, wanted: Iterable[Indices]) -> Iterator[Columns]:
        """The rows at each list of positions in the split."""
        opened = in_parallel(self.cache.open, self.shards, _DOWNLOADS)
        starts = np.cumsum([0, *(shard.rows for shard in self.shards)])
        for rows in wanted:
            owners = np.searchsorted(starts, rows, side="right") - 1
            yield _gather(opened, *_by_owner(owners, rows - starts[owners], len(opened)), self.forms)

    def _rows_of_part(self, source: Source, table: pa.Table) -> Indices:
        assert source.part is not None
        return np.arange(source.part.start, source.part.stop, source.part.step)

    def _rows_of_whole(self, shard: int, places: Indices) -> Indices:
        return places

    def _open(self, source: Source) -> OpenShard:
        shard = self.shards[source.shard]
        return (
            self.cache.open(shard)
            if source.part is None
            else self.cache.open_part(shard, partial(self._rows_of_part, source))
        )

    def _rows(self, stretch: Stretch, opened: list[OpenShard], start: int) -> Columns:
        parts, back = _by_owner(*stretch.locate(start, min(start + self._chunk, stretch.rows)), len(opened))
        sources = [stretch.sources[owner] for owner, _ in parts]
        parts = [
            (owner, self._rows_of_whole(source.shard, places) if source.part is None else places)
            for source, (owner, places) in zip(sources, parts, strict=True)
        ]
        return _gather(opened, parts, back, self.forms)

    def read(self, stretches: Sequence[Stretch], skip: int) -> Iterator[Columns]:
        """The rows after the first `skip`, in chunks. The next stretch is fetched while one is in use."""
        first = 0
        while first < len(stretches) and skip >= stretches[first].rows:
            skip -= stretches[first].rows
            first += 1
        stretches = stretches[first:]
        pool = ThreadPoolExecutor(_DOWNLOADS, thread_name_prefix="rayxla-shards")

        def fetch(at: int) -> list[Future[OpenShard]]:
            return [pool.submit(self._open, source) for source in stretches[at].sources] if at < len(stretches) else []

        try:
            coming = fetch(0)
            for at, stretch in enumerate(stretches):
                current, coming = coming, fetch(at + 1)
                opened = [future.result() for future in current]
                for start in range(skip, stretch.rows, self._chunk):
                    yield self._rows(stretch, opened, start)
                skip = 0
                del opened, current
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class WeightedReader(Reader):
    """Reads rows in proportion to their weights. Its stretches index a shard's random draws, not the shard's rows."""

    totals: list[float]
    _draws: weights.Draws

    def __init__(self, cache: ShardCache, shards: Sequence[Shard], column: str) -> None:
        super().__init__(cache, shards)
        self.column = column
        self._running: list[weights.Floats] = []

    def keep_all(self) -> None:
        """Keep the cumulative weights of all shards, for a split that fits in the node's cache."""
        ends = np.cumsum([shard.rows for shard in self.shards])
        self._running = np.split(weights.on_disk(int(ends[-1])), ends[:-1])

        def keep(index: int) -> float:
            self._running[index][:] = weights.running_total(
                self.cache.open(self.shards[index]).columns[self.column], self.column
            )
            return float(self._running[index][-1])

        self.totals = in_parallel(keep, range(len(self.shards)), _DOWNLOADS)

    def _running_of(self, table: pa.Table) -> weights.Floats:
        return weights.running_total(table[self.column].to_numpy(), self.column)

    def totals_of(self, indices: Iterable[int]) -> list[float]:
        return in_parallel(
            lambda at: float(self._running_of(self.cache.read(self.shards[at]))[-1]), indices, _DOWNLOADS
        )

    def drawing(self, draws: weights.Draws) -> Self:
        reader = copy.copy(self)
        reader._draws = draws
        return reader

    def _rows_of_part(self, source: Source, table: pa.Table) -> Indices:
        return self._draws.rows(source.shard, super()._rows_of_part(source, table), self._running_of(table))

    def _rows_of_whole(self, shard: int, places: Indices) -> Indices:
        return self._draws.rows(shard, places, self._running[shard])


def count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _cut(columns: Columns, start: int, stop: int | None) -> Columns:
    return {name: column[start:stop] for name, column in columns.items()}


def _join(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def batches(chunks: Iterator[Columns], size: int) -> Iterator[list[Columns]]:
    """Batches of `size` rows and a last smaller one, as a list per chunk."""
    rest: list[Columns] = []
    for chunk in chunks:
        rows, start, ready = count(chunk), 0, []
        if rest:
            start = size - sum(map(count, rest))
            rest.append(_cut(chunk, 0, start))
            if start > rows:
                continue
            ready.append(_join(rest))
        end = rows - (rows - start) % size
        ready += [_cut(chunk, at, at + size) for at in range(start, end, size)]
        rest = [_cut(chunk, end, None)] if end < rows else []
        yield ready
    if rest:
        yield [_join(rest)]
