"""The feed as Lightning sees it: sized iterables of batches, made ahead of the training thread."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from airflow_provider_rayxla.cluster.feed import order, rows
from airflow_provider_rayxla.cluster.feed.rows import Columns
from airflow_provider_rayxla.cluster.feed.shard_cache import ShardCache
from airflow_provider_rayxla.rows.arrays import with_nulls_as_nan
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.usercode.batching import Batching

_AHEAD = 4
_END = object()


def ahead(produce: Callable[[], Iterator[list[Any]]]) -> Iterator[Any]:
    """Run `produce` in a thread. An error there is raised here, and leaving early ends the thread."""
    ready: queue.Queue[Any] = queue.Queue(_AHEAD)
    left = threading.Event()

    def work() -> None:
        try:
            for group in produce():
                ready.put(group)
                if left.is_set():
                    return
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=work, daemon=True, name="rayxla-feed").start()
    try:
        while (group := ready.get()) is not _END:
            if isinstance(group, BaseException):
                raise group
            yield from group
    finally:
        left.set()
        with suppress(queue.Empty):
            while True:
                ready.get_nowait()


class _Feed:
    def __init__(self, dataset: Dataset, split: str, global_batch_size: int, world: int, batching: Batching) -> None:
        self.shards, self.rows = dataset.shards(split), dataset.rows(split)
        self.global_batch_size, self.world, self.batching = global_batch_size, world, batching
        self.own_batch_size = global_batch_size // world
        self.cache = ShardCache(dataset.store.storage)
        self._nullable = dataset.record.nullable

    def _columns(self, stretches: Sequence[order.Stretch], first: int = 0) -> Iterator[list[Columns]]:
        chunks = rows.read(self.cache, self.shards, stretches, first * self.own_batch_size)
        return rows.batches((with_nulls_as_nan(chunk, self._nullable) for chunk in chunks), self.own_batch_size)

    def _made(self, groups: Iterator[list[Columns]], first: int, *, training: bool, epoch: int) -> Iterator[list[Any]]:
        step = first
        for group in groups:
            made, since = [], time.monotonic()
            for columns in group:
                made.append(self.batching(columns, training=training, epoch=epoch, step=step))
                step += 1
                # Cheap batches cross to the training thread in bulk. Slow or collated ones go one by one.
                if self.batching.collate or time.monotonic() - since > 0.005:
                    yield made
                    made, since = [], time.monotonic()
            if made:
                yield made


class TrainingFeed(_Feed):
    """Equally many batches of one size on every rank. `position` gives the epoch and the first batch to serve."""

    shuffle = True
    position: Callable[[], tuple[int, int]] = staticmethod(lambda: (0, 0))

    def __len__(self) -> int:
        return self.rows // self.global_batch_size

    def __iter__(self) -> Iterator[Any]:
        # A generator, so the position is read at the first batch. Lightning makes iterators earlier, and drops some.
        epoch, first = self.position()
        where = self.shards, self.global_batch_size, self.world, self.batching.rank
        stretches = order.shuffled(*where, self.batching.seed, epoch) if self.shuffle else order.in_order(*where)
        yield from ahead(lambda: self._made(self._columns(stretches, first), first, training=True, epoch=epoch))


class EvaluationFeed(_Feed):
    """Every row once. All ranks take equally many batches: one that runs out gets a filler, which must not count."""

    def __len__(self) -> int:
        return math.ceil(math.ceil(self.rows / self.world) / self.own_batch_size)

    def rows_in(self, batch_index: int) -> int:
        """How many rows of a batch count on this rank."""
        rank = self.batching.rank
        own = self.rows * (rank + 1) // self.world - self.rows * rank // self.world
        return max(0, min(self.own_batch_size, own - batch_index * self.own_batch_size))

    def _groups(self) -> Iterator[list[Columns]]:
        yield from self._columns(order.every_row(self.shards, self.world, self.batching.rank))
        if not self.rows_in(len(self) - 1):
            yield from self._columns(order.between(self.shards, 0, 1))

    def __iter__(self) -> Iterator[Any]:
        yield from ahead(lambda: self._made(self._groups(), 0, training=False, epoch=0))
