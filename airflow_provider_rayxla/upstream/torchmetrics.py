"""The state of torchmetrics objects, and two patches of their base class.

The class is patched because an object may be anywhere, such as in a plain dict or a callback, where nothing finds it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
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


def replace_sync(merge: Callable[[Metric], None]) -> None:
    """`merge` gives an object the states of all ranks, unless the object names a function or a group of its own."""

    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        if dist_sync_fn is gather_all_tensors and (process_group or metric.process_group) is None:
            merge(metric)
        else:
            _stock_sync(metric, dist_sync_fn, process_group)

    Metric._sync_dist = sync  # type: ignore[method-assign,assignment]
