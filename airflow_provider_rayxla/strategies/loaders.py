"""Keeping ranks in step when their data loaders are not."""

import warnings
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len

from airflow_provider_rayxla.distributed import control

_END = object()


class _EndsTogether:
    """A loader without a length, which ends on all ranks as soon as it ends on one."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("loader"), name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(iter(self.loader))

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        count = 0
        while all(more := control.gather("fetching a training batch", (batch := next(batches, _END)) is not _END)):
            count += 1
            yield batch
        if any(more):
            warnings.warn(
                f"The loader of rank {more.index(False)} ended after {count} batches, so all ranks end the epoch.",
                stacklevel=1,
            )


class _StatefulEndsTogether(_EndsTogether):
    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)


def in_step(loader: Any) -> Any:
    """A training loader that gives every rank equally many batches, or an error."""
    length = sized_len(loader)
    advice = "Give every rank equally many, for example with a DistributedSampler."
    control.agree("the number of their training batches", length, advice)
    if length is not None:
        return loader
    return _StatefulEndsTogether(loader) if hasattr(loader, "load_state_dict") else _EndsTogether(loader)
