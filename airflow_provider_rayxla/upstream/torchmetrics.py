"""The state of torchmetrics objects, and patches of their base classes.

The classes are patched because an object may be where nothing finds it, such as in a plain dict or a callback.
"""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors

_HALF = (torch.bfloat16, torch.float16)
_stock_sync = Metric._sync_dist


def save(metric: Metric) -> dict[str, Any]:
    """The whole state, which `state_dict` leaves out."""
    states = {name: list(s) if isinstance(s, list) else s.clone() for name, s in metric.metric_state.items()}
    return {**states, "_update_count": metric._update_count}


def restore(metric: Metric, saved: dict[str, Any]) -> None:
    vars(metric).update(saved, _computed=None)


def reductions(metric: Metric) -> dict[str, Callable[[Any], Any] | None]:
    """For each state, the function that combines the ranks' values."""
    return metric._reductions  # type: ignore[return-value]


def settings(metric: Metric) -> dict[str, Any]:
    """The attributes that are neither a declared state nor changed by torchmetrics in every update."""
    changing = {*metric._reductions, "_computed", "_defaults", "_dtype", "_forward_cache", "_update_count"}
    return {name: value for name, value in vars(metric).items() if name not in changing}


def syncs_as_usual(metric: Metric) -> bool:
    """Whether `compute` gathers the declared states from all ranks, and nothing else."""
    is_custom = metric.dist_sync_fn or metric.process_group or type(metric)._sync_dist is not Metric._sync_dist
    return metric.sync_on_compute and not is_custom


def has_exact_reductions(metric: Metric) -> bool:
    """Whether combining the states of parts gives the state of the whole. A mean of means does not."""

    def is_exact(name: str, reduce: Any) -> bool:
        starts_at_zero = isinstance(default := metric._defaults[name], Tensor) and not default.any()
        return reduce in (dim_zero_cat, dim_zero_max, dim_zero_min) or (reduce is dim_zero_sum and starts_at_zero)

    return all(is_exact(name, reduce) for name, reduce in metric._reductions.items())


def widen(metric: Metric) -> None:
    """Keep sums in float32. In bfloat16, 256 + 1 is 256."""
    for states in (metric._defaults, vars(metric)):
        for name in metric._defaults:
            if isinstance(state := states[name], Tensor) and state.dtype in _HALF:
                states[name] = state.float()
    if metric._dtype in _HALF:
        metric._dtype = torch.float32


def before_each_change(action: Callable[[Metric], None]) -> None:
    """Call `action` before any object is updated or reset. Both begin by setting the count of updates."""
    stock = Metric.__setattr__

    def set_attribute(metric: Metric, name: str, value: Any) -> None:
        if name == "_update_count" and name in vars(metric) and "_defaults" in vars(metric):
            action(metric)
        stock(metric, name, value)

    Metric.__setattr__ = set_attribute  # type: ignore[method-assign,assignment]


def keep_collections_apart() -> None:
    """Make each member of a collection keep its own state.

    By default, members with equal states share one, which is assigned to them whenever the collection is read. Nobody
    could then tell when a member has been updated, or take that back.
    """

    def ungrouped(collection: MetricCollection, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})
        return stock(collection, *args, **kwargs)

    for name in ("update", "forward"):
        setattr(MetricCollection, name, partialmethod(ungrouped, getattr(MetricCollection, name)))


def replace_sync(merge: Callable[[Metric], None]) -> None:
    """`merge` gives an object the states of all ranks, unless the object names a function or a group of its own."""

    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        if dist_sync_fn is gather_all_tensors and (process_group or metric.process_group) is None:
            merge(metric)
        else:
            _stock_sync(metric, dist_sync_fn, process_group)

    Metric._sync_dist = sync  # type: ignore[method-assign,assignment]
