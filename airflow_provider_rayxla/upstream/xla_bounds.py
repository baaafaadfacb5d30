"""Noticing an id, a label or an index that is out of range. PyTorch raises an error for one, and XLA does not.

Reading each index would make every step wait for the device. So the device keeps the lowest and the highest value that
each kind of use has had, and `check` reads them at a moment when the host waits anyway.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.upstream.xla_kernels import overriding


@dataclass(frozen=True)
class _Use:
    what: str
    low: int
    high: int


# For each use: the lowest value, and the negative of the highest.
_extremes: dict[_Use, Tensor] = {}
_unread: set[_Use] = set()


def _require(use: _Use, extremes: Tensor) -> None:
    lowest, highest = extremes[0].item(), -extremes[1].item()
    if not use.low <= lowest <= highest <= use.high:
        raise DataError(
            f"{use.what} was {highest if lowest >= use.low else lowest}, but must be from {use.low} to {use.high}. "
            "If the data has new ids or classes, make the model large enough for them, or map them to a known one."
        )


def _note(what: str, values: Tensor, low: int, high: int) -> None:
    if not values.numel():
        return
    use, values = _Use(what, low, high), values.detach()
    values = values.float() if values.is_floating_point() else values.long()
    extremes = torch.stack([values.min(), -values.max()])
    if values.device.type != "xla":
        _require(use, extremes)
        return
    if use not in _extremes:
        # Data from the host, so that the first step has the same graph as the later ones.
        _extremes[use] = torch.tensor([high, -low], dtype=values.dtype).to(values.device)
    _extremes[use] = torch.minimum(_extremes[use], extremes)
    _unread.add(use)


def check() -> None:
    """Raise `DataError` for a value since the last call that was out of range. This waits for the device."""
    # In the order of first use, since the hosts of one mesh must read together.
    for use in [use for use in _extremes if use in _unread]:
        _unread.discard(use)
        _require(use, _extremes[use].cpu())


def forget() -> None:
    _extremes.clear()
    _unread.clear()


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


# `embedding_bag` runs on the host, where PyTorch checks the ids.
@overriding("embedding")
def _embedding(stock: Any, weight: Tensor, ids: Tensor, *args: Any) -> Any:
    _note(f"An id for an embedding of {len(weight)} rows", ids, 0, len(weight) - 1)
    return stock(weight, ids, *args)


@overriding("nll_loss_forward", "nll_loss2d_forward")
def _loss(stock: Any, scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    classes = scores.shape[min(1, scores.dim() - 1)]
    _note(f"A label for a loss over {classes} classes", labels.masked_fill(labels == ignore_index, 0), 0, classes - 1)
    return stock(scores, labels, weight, reduction, ignore_index)


@overriding("binary_cross_entropy")
def _probabilities(stock: Any, predicted: Tensor, labels: Tensor, *args: Any) -> Any:
    _note("A label for binary_cross_entropy", labels, 0, 1)
    _note("A prediction for binary_cross_entropy", predicted, 0, 1)
    return stock(predicted, labels, *args)


def _along_a_dimension(name: str, overloads: str, *, from_the_end: bool = False) -> None:
    @overriding(*overloads.split())
    def kernel(stock: Any, tensor: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        size = _size(tensor, dim)
        _note(f"An index of {name} into {size} entries", index, -size if from_the_end else 0, size - 1)
        return stock(tensor, dim, index, *args, **kwargs)


for _name in ("gather", "index_select", "scatter_add", "index_add", "index_copy"):
    _along_a_dimension(_name, _name)
_along_a_dimension("one_hot or scatter", "scatter.src scatter.value scatter.reduce scatter.value_reduce")
_along_a_dimension("scatter_reduce", "scatter_reduce.two")
_along_a_dimension("index_fill", "index_fill.int_Scalar index_fill.int_Tensor", from_the_end=True)


@overriding("take", "put")
def _flat(stock: Any, tensor: Tensor, index: Tensor, *args: Any) -> Any:
    _note(f"An index of take or put into {tensor.numel()} entries", index, -tensor.numel(), tensor.numel() - 1)
    return stock(tensor, index, *args)


@overriding("index.Tensor", "index_put")
def _brackets(stock: Any, tensor: Tensor, indexes: list[Tensor | None], *args: Any) -> Any:
    dim = 0
    for index in indexes:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None and dim < tensor.dim():
            size = tensor.shape[dim]
            _note(f"An index in brackets, into {size} entries,", index, -size, size - 1)
        dim += 1
    return stock(tensor, indexes, *args)
