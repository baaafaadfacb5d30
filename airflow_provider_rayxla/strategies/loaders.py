"""Fitting the user's data loaders to the ranks."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DistributedSampler

from airflow_provider_rayxla.distributed import control, process, solo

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


def _in_step(loader: Any) -> Any:
    """A training loader that gives every rank equally many batches, or an error."""
    length = sized_len(loader)
    advice = "Give every rank equally many, for example with a DistributedSampler."
    control.agree("the number of their training batches", length, advice)
    if length is not None:
        return loader
    return _StatefulEndsTogether(loader) if hasattr(loader, "load_state_dict") else _EndsTogether(loader)


def _undivided(owner: Any) -> Any:
    """A loader or sampler in which a `DistributedSampler` gives all rows. It is copied, since training may share it."""
    if isinstance(owner, DistributedSampler):
        rows = len(owner.dataset)  # type: ignore[arg-type]
        changes = {"num_replicas": 1, "rank": 0, "num_samples": rows, "total_size": rows}
        if owner.num_replicas == 1:
            return owner
    else:
        parts = {name: getattr(owner, "__dict__", {}).get(name) for name in ("sampler", "batch_sampler")}
        changes = {name: new for name, old in parts.items() if old is not None and (new := _undivided(old)) is not old}
    if changes:
        owner = copy.copy(owner)
        vars(owner).update(changes)
    return owner


def for_this_rank(loader: Any, *, training: bool) -> Any:
    if solo.is_alone():
        return _undivided(loader)
    return _in_step(loader) if training and process.current().world_size > 1 else loader
