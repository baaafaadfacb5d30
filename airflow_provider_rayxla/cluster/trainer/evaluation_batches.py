"""The batches of a validation or a test on several ranks: fetching a rank's share, and checking that all ranks' loaders
would give the same ones.
"""

import copy
import io
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed
from airflow_provider_rayxla.distributed import control, process, shards, solo
from airflow_provider_rayxla.distributed.seeds import seed_host
from airflow_provider_rayxla.protocol.errors import ConfigurationError

_END = object()


class _Checksum(pickle.Pickler):
    """A pickler reaches the values in any kind of batch. What it writes is not used."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.of_arrays = self.of_others = 0

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            value = (
                shards.whole_result(value)
                .flatten()
                .clone(memory_format=torch.contiguous_format)
                .view(torch.uint8)
                .numpy()
            )
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.of_arrays = zlib.crc32(value.tobytes(), self.of_arrays)
            return 0
        if isinstance(value, str | bytes | float | int):
            # A sum, because the order of a set differs between processes.
            self.of_others += zlib.crc32(ascii(value).encode())
        return None


def checksum(batch: Any) -> int:
    """Of a batch's tensors and arrays, or else of its text and numbers. Text beside tensors may be a node's paths."""
    found = _Checksum()
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        found.dump(batch)
    return found.of_arrays or found.of_others


def _require_same(what: object) -> None:
    if len(set(control.gather("comparing the batches to evaluate", what))) > 1:
        raise ConfigurationError(
            "A validation or test loader gives each worker other batches, so its metrics would not be those of one "
            "process. Let it give all rows, which the workers then divide: take the rank and the world size in "
            "val_dataloader() or test_dataloader(), where they are 0 and 1, and not in setup(). If it has a random "
            "generator of its own, seed that alike on all workers."
        )


def fetched(batches: Iterable[Any], indexes: Iterable[int]) -> Iterator[Any]:
    """Fetch each batch with the global generators seeded by its index, and so alike on all ranks."""
    iterator = None
    for index in indexes:
        with solo.loading(), isolate_rng(include_cuda=False):
            seed_host(index)
            iterator = iter(batches) if iterator is None else iterator
            batch = next(iterator, _END)
        if batch is _END:
            return
        yield batch


class Checked:
    """All batches of a loader, each compared with the other ranks'."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        for batch in fetched(self.loader, count()):
            _require_same(checksum(batch))
            yield batch
        _require_same(None)


def all_batches(loader: Any) -> Iterable[Any]:
    return loader if isinstance(loader, EvaluationFeed) else Checked(loader)


class InTurn:
    """Divides any loader: every rank fetches all batches, and keeps one of each round.

    Call `first`, and then either `own` or `others`, which give batches with their indexes.
    """

    def __init__(self, loader: Any, limit: int | float) -> None:
        self._batches = enumerate(islice(Checked(loader), None if math.isinf(limit) else int(limit)))

    def first(self) -> list[Any]:
        """The first batch, if there is one."""
        return [batch for _, batch in islice(self._batches, 1)]

    def others(self) -> Iterator[tuple[int, Any]]:
        return self._batches

    def own(self) -> Iterator[tuple[int, Any] | None]:
        """This rank's share of the others. It ends with None if that is a batch fewer than another rank has."""
        place = process.current()
        while True:
            mine, seen = None, 0
            for seen, found in enumerate(islice(self._batches, place.world_size), 1):
                mine = found if seen == place.rank + 1 else mine
            if not seen:
                return
            yield mine


class InBlocks:
    """Divides a loader that can skip batches: each rank fetches only a block of them. It is used like `InTurn`."""

    def __init__(self, loader: Any, limit: int | float) -> None:
        self._loader, self._count = loader, int(limit)
        if isinstance(loader, DataLoader):
            self._sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
            with solo.loading(), isolate_rng(include_cuda=False):
                seed_host(0)
                self._samples = list(islice(getattr(loader, self._sampler), self._count))
            self._count = len(self._samples)
            _require_same(zlib.crc32(repr(self._samples).encode()))
        place, others = process.current(), max(self._count - 1, 0)
        self._block = range(*(1 + others * rank // place.world_size for rank in (place.rank, place.rank + 1)))
        self._longest = math.ceil(others / place.world_size)
        self._batches = self._select([0, *self._block])

    def _select(self, indexes: Sequence[int]) -> Iterator[Any]:
        if isinstance(self._loader, EvaluationFeed):
            yield from self._loader.select(indexes)
            return
        # A DataLoader refuses a new sampler, and its subclass may have any constructor.
        loader = copy.copy(self._loader)
        vars(loader).update({self._sampler: [self._samples[index] for index in indexes]}, persistent_workers=False)
        yield from fetched(loader, indexes)

    def first(self) -> list[Any]:
        found = list(islice(self._batches, min(self._count, 1)))
        if isinstance(self._loader, DataLoader):
            _require_same(checksum(found))
        return found

    def others(self) -> Iterator[tuple[int, Any]]:
        self._batches = self._select(range(1, self._count))
        return enumerate(self._batches, 1)

    def own(self) -> Iterator[tuple[int, Any] | None]:
        yield from zip(self._block, self._batches, strict=False)
        yield from [None] * (self._longest - len(self._block))


def divided(loader: Any, limit: int | float) -> InTurn | InBlocks:
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    can_skip = isinstance(loader, EvaluationFeed) or (is_plain and not has_iterable_dataset(loader))
    return InBlocks(loader, limit) if can_skip and not math.isinf(limit) else InTurn(loader, limit)
