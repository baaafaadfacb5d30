"""Making every torchmetrics object of a worker compute what it would in one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from airflow_provider_rayxla.distributed import control, process, shards, solo
from airflow_provider_rayxla.upstream import torchmetrics

# The attribute which says that an object has seen all rows on this rank, and not only this rank's share.
IS_WHOLE = "rayxla_is_whole"


@dataclass
class Changes:
    """What happened to torchmetrics objects within `watching`."""

    # By id: the object, and its state before the first change.
    changed: dict[int, tuple[Metric, dict[str, Any]]] = field(default_factory=dict)
    was_computed: bool = False

    @property
    def can_be_merged(self) -> bool:
        """Whether the ranks' states, once combined, are those of one process that had all batches."""
        return not self.was_computed and all(_can_be_merged(metric) for metric, _ in self.changed.values())

    def take_back(self) -> None:
        for metric, state in self.changed.values():
            torchmetrics.restore(metric, state)

    def note_as_shares(self) -> None:
        for metric, _ in self.changed.values():
            vars(metric)[IS_WHOLE] = False


_watchers: list[Changes] = []


@contextmanager
def watching() -> Iterator[Changes]:
    _watchers.append(Changes())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def _can_be_merged(metric: Metric) -> bool:
    # torchmetrics' own classes are written for their reductions, even where the states are merely stacked.
    is_stock = type(metric).__module__.startswith("torchmetrics.")
    return torchmetrics.syncs_as_usual(metric) and (is_stock or torchmetrics.has_exact_reductions(metric))


def _before_change(metric: Metric) -> None:
    torchmetrics.widen(metric)
    for changes in _watchers:
        if id(metric) not in changes.changed:
            changes.changed[id(metric)] = metric, torchmetrics.save(metric)
    vars(metric)[IS_WHOLE] = solo.is_alone() and not solo.has_own_batches()


def _merge(metric: Metric) -> None:
    """Combine the ranks' states through the hosts, in one exchange."""
    place, states = process.current(), metric.metric_state
    for changes in _watchers:
        changes.was_computed = True
    # On a mesh over several hosts, a tensor holds the rows of all ranks already.
    is_whole = vars(metric).get(IS_WHOLE) or solo.has_own_batches() or place.spans_hosts or place.world_size == 1
    # The shapes in a metric that keeps every row, such as AUROC, depend on the data. XLA would compile it anew in
    # each epoch, so it is computed on the host.
    keeps_rows = any(isinstance(state, list) for state in states.values())
    on_host = place.device.xla and keeps_rows and not [*metric.parameters(), *metric.buffers()]
    if is_whole and not on_host:
        return
    own = apply_to_collection(states, Tensor, shards.whole_result)
    ranks: list[Any] = (
        [] if is_whole else control.gather(f"computing {type(metric).__name__}", metric.update_called and own)
    )
    # A rank that has had no rows is left out, since a state may take its shape from the first ones.
    ranks = [one for one in ranks if one] or [own]
    for name, reduce in torchmetrics.reductions(metric).items():
        parts = [one[name] for one in ranks]
        merged: Any = list(chain(*parts)) if isinstance(own[name], list) else torch.stack(parts)
        if reduce and len(merged):
            merged = reduce(merged)
        setattr(metric, name, merged if on_host else apply_to_collection(merged, Tensor, Tensor.to, metric.device))


@cache
def install() -> None:
    """Patch the process."""
    if process.current().world_size > 1:
        torchmetrics.keep_collections_apart()
    torchmetrics.before_each_change(_before_change)
    torchmetrics.replace_sync(_merge)
