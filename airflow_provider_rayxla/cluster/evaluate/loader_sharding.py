"""Sharing a user's data loader among the ranks without the padding that a `DistributedSampler` adds."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, DistributedSampler

from airflow_provider_rayxla.protocol.errors import ConfigurationError


def count_rows(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:
        raise ConfigurationError("A batch holds no tensor, so its rows cannot be counted.") from None


def can_shard(loader: Any) -> bool:
    """False for a loader that may already divide its rows among the ranks."""
    if not isinstance(loader, DataLoader) or has_iterable_dataset(loader):
        return False
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    return not any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def resized(loader: Any, batch_size: int) -> Any:
    """A plain `DataLoader` with another batch size. Any other loader makes its own batches, and stays as it is."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        return loader
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    sampler = None if has_iterable_dataset(loader) else loader.sampler
    return DataLoader(loader.dataset, batch_size, sampler=sampler, **{name: getattr(loader, name) for name in kept})


class ShardedLoader:
    """Gives whole batches to the ranks in turn. A rank with none in the last round gets a padding batch that counts 0
    rows.
    """

    def __init__(self, loader: Any, world: int, rank: int) -> None:
        self.loader, self.world, self.rank = loader, world, rank
        self._rows: list[int] = []

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self.world)

    def rows_in(self, batch_index: int) -> int:
        return self._rows[batch_index]

    def __iter__(self) -> Iterator[Any]:
        self._rows, batches = [], iter(self.loader)
        while turn := list(islice(batches, self.world)):
            own = self.rank < len(turn)
            self._rows.append(count_rows(turn[self.rank]) if own else 0)
            yield turn[self.rank if own else 0]
