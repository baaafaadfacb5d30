"""The feed as Lightning sees it: sized iterables of batches, made ahead of the training thread."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from airflow_provider_rayxla.cluster.feed import collating, mixing, order, rows
from airflow_provider_rayxla.cluster.feed.rows import Columns, Reader, WeightedReader
from airflow_provider_rayxla.cluster.feed.shard_cache import ShardCache
from airflow_provider_rayxla.cluster.feed.weights import Draws
from airflow_provider_rayxla.protocol import null_forms
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.usercode.batching import Batching

_AHEAD = 4
_END = object()


def ahead(produce: Callable[[], Iterator[list[Any]]], most: int = _AHEAD) -> Iterator[Any]:
    """Run `produce` in a thread. An error there is raised here, and leaving early ends the thread."""
    ready: queue.Queue[Any] = queue.Queue(most)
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
    """With `collate_workers`, that many processes run `collate`. Without, the feed's own thread does."""

    collate_workers: int | None = None

    def __init__(self, dataset: Dataset, split: str, global_batch_size: int, world: int, batching: Batching) -> None:
        self.shards, self.rows = dataset.shards(split), dataset.rows(split)
        self.global_batch_size, self.world, self.batching = global_batch_size, world, batching
        self.own_batch_size = global_batch_size // world
        self.cache = ShardCache(dataset.store.storage)
        self.reader = Reader(self.cache, self.shards)
        self.reader.forms = null_forms.choose(dataset.record.columns, dataset.record.statistics)

    def keep_forms(self, trained: Mapping[str, str]) -> None:
        """Give `collate` each column with nulls in the same representation as when the model was trained."""
        self.reader.forms = {**self.reader.forms, **trained}

    def _columns(self, reader: Reader, stretches: Sequence[order.Stretch], first: int = 0) -> Iterator[list[Columns]]:
        chunks = reader.read(stretches, first * self.own_batch_size)
        return rows.batches(chunks, self.own_batch_size)

    def _made(self, groups: Iterator[list[Columns]], first: int, *, training: bool, epoch: int) -> Iterator[list[Any]]:
        def make(step: int, columns: Columns) -> Any:
            return self.batching(columns, training=training, epoch=epoch, step=step)

        if self.batching.collate and self.collate_workers:
            work, key = enumerate(chain.from_iterable(groups), first), [self.batching.seed, epoch, self.batching.rank]
            yield from ([batch] for batch in collating.in_processes(make, work, self.collate_workers, key))
            return
        step = first
        for group in groups:
            made, since = [], time.monotonic()
            for columns in group:
                made.append(make(step, columns))
                step += 1
                # Cheap batches are passed to the training thread in groups. Slow or collated ones are passed one by
                # one.
                if self.batching.collate or time.monotonic() - since > 0.005:
                    yield made
                    made, since = [], time.monotonic()
            if made:
                yield made


class TrainingFeed(_Feed):
    """Equally many batches of one size on every rank. `position` gives the epoch and the first batch to serve.

    `send` puts a batch on the device.
    """

    shuffle = True
    mixing: Mixing = Mixing()
    position: Callable[[], tuple[int, int]] = staticmethod(lambda: (0, 0))
    send: Callable[[Any], Any] | None = None
    _weighted: WeightedReader | None = None

    def __len__(self) -> int:
        return self.rows // self.global_batch_size

    @property
    def is_mixed_fully(self) -> bool:
        return self.shuffle and self.mixing.window_rows is None

    def weigh_by(self, column: str, gather: Callable[[Any], list[Any]]) -> None:
        """Read every weight once. `gather` gives each rank's value, so that they can share the work."""
        self._weighted = WeightedReader(self.cache, self.shards, column)
        self._weighted.forms = self.reader.forms
        if self.is_mixed_fully:
            self._weighted.keep_all()
            return
        shares = gather(self._weighted.totals_of(range(self.batching.rank, len(self.shards), self.world)))
        self._weighted.totals = [shares[index % self.world][index // self.world] for index in range(len(self.shards))]

    def _epoch(self, epoch: int) -> tuple[Reader, list[order.Stretch]]:
        where, key = (self.global_batch_size, self.world, self.batching.rank), [self.batching.seed, epoch]
        if not self.shuffle:
            return self.reader, order.in_order(self.shards, *where)
        reader, sizes = self.reader, [shard.rows for shard in self.shards]
        if weighted := self._weighted:
            draws = Draws(weighted.totals, self.rows, key, weighted.column)
            reader, sizes = weighted.drawing(draws), draws.sizes
        if self.mixing.window_rows is None:
            mixing.allow_open_files(len(sizes))
            return reader, order.fully_shuffled(sizes, *where, key)
        return reader, order.windowed(sizes, *where, key, self.mixing.window_rows)

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        return ahead(lambda: self._made(self._columns(*self._epoch(epoch), first), first, training=True, epoch=epoch))

    def __iter__(self) -> Iterator[Any]:
        # A generator, so the position is read at the first batch. Lightning makes iterators earlier, and drops some.
        batches, send = self._batches(*self.position()), self.send
        yield from ahead(lambda: ([send(batch)] for batch in batches), 1) if send else batches


class EvaluationFeed(_Feed):
    """Every row once, in the dataset's order. The batches are the same on every rank, and for any number of ranks."""

    def __init__(self, dataset: Dataset, split: str, batch_size: int, batching: Batching) -> None:
        super().__init__(dataset, split, batch_size, 1, replace(batching, rank=0))

    def __len__(self) -> int:
        return math.ceil(self.rows / self.own_batch_size)

    def rows_in(self, batch_index: int) -> int:
        return min(self.own_batch_size, self.rows - batch_index * self.own_batch_size)

    def _between(self, first: int, stop: int) -> Iterator[list[Any]]:
        stretches = order.between(self.shards, first * self.own_batch_size, stop * self.own_batch_size)
        return self._made(self._columns(self.reader, stretches), first, training=False, epoch=0)

    def select(self, indexes: Sequence[int]) -> Iterator[Any]:
        """The batches that have these indexes. Only their shards are read."""
        runs = [[index for _, index in run] for _, run in groupby(enumerate(indexes), lambda one: one[1] - one[0])]
        return ahead(lambda: chain.from_iterable(self._between(run[0], run[-1] + 1) for run in runs))

    def of_rows(self, batches: Sequence[tuple[int, Any]]) -> Iterator[Any]:
        """A batch for each list of positions in the split. The number beside the list seeds `collate`."""
        work = zip((step for step, _ in batches), self.reader.pick(rows for _, rows in batches), strict=True)

        def make(step: int, columns: Columns) -> Any:
            return self.batching(columns, training=False, epoch=0, step=step)

        if self.batching.collate and self.collate_workers:
            return collating.in_processes(make, work, self.collate_workers, [self.batching.seed, 0, 0])
        return (make(*one) for one in work)

    def __iter__(self) -> Iterator[Any]:
        return self.select(range(len(self)))
