"""Reading a rank's rows from the node's shards, and cutting them into batches of columns."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.cluster.feed.order import Indices, Stretch
from airflow_provider_rayxla.cluster.feed.shard_cache import OpenShard, ShardCache
from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.rows.arrays import to_numpy

Columns = dict[str, NDArray[Any]]

# Rows are gathered for many batches at once, so that the cost per shard and column is spread over them.
_CHUNK_BYTES = 8 << 20
_DOWNLOADS = 4


def _take(column: NDArray[Any] | pa.Array, places: Indices) -> NDArray[Any]:
    return column.take(places, axis=0) if isinstance(column, np.ndarray) else to_numpy(column.take(places))


def _gather(shards: dict[int, OpenShard], owners: Indices, places: Indices) -> Columns:
    """Copies, never views: a batch may be changed in place, and the shard is read-only."""
    if len(shards) == 1:
        return {name: np.require(_take(c, places), requirements="W") for name, c in shards[owners[0]].columns.items()}
    grouped = np.argsort(owners, kind="stable")
    indices, counts = np.unique(owners, return_counts=True)
    parts = list(zip(indices, np.split(places[grouped], np.cumsum(counts)[:-1]), strict=True))
    back = np.empty_like(grouped)
    back[grouped] = np.arange(len(grouped))
    return {
        name: np.concatenate([_take(shards[index].columns[name], rows) for index, rows in parts]).take(back, axis=0)
        for name in shards[owners[0]].columns
    }


def read(cache: ShardCache, shards: Sequence[Shard], stretches: Sequence[Stretch], skip: int) -> Iterator[Columns]:
    """The rows after the first `skip`, in chunks. The next stretch is fetched while one is in use."""
    first = 0
    while first < len(stretches) and skip >= stretches[first].rows:
        skip -= stretches[first].rows
        first += 1
    stretches = stretches[first:]
    chunk = max(1, _CHUNK_BYTES * sum(s.rows for s in shards) // max(1, sum(s.decoded_size for s in shards)))
    pool = ThreadPoolExecutor(_DOWNLOADS, thread_name_prefix="rayxla-shards")

    def fetch(at: int) -> dict[int, Future[OpenShard]]:
        return {i: pool.submit(cache.open, shards[i]) for i in stretches[at].shards} if at < len(stretches) else {}

    try:
        coming = fetch(0)
        for at, stretch in enumerate(stretches):
            current, coming = coming, fetch(at + 1)
            owners, places = stretch.locate()
            opened = {index: future.result() for index, future in current.items()}
            for start in range(skip, stretch.rows, chunk):
                yield _gather(opened, owners[start : start + chunk], places[start : start + chunk])
            skip = 0
            del opened, current, owners, places
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
