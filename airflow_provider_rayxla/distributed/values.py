"""Reducing and gathering logged values and metric states, through the hosts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from airflow_provider_rayxla.distributed import control, shards
from airflow_provider_rayxla.protocol.errors import ConfigurationError


def _gather(label: str, tensor: Tensor) -> list[Tensor]:
    # The tensor is sent as bytes, because pickling a view would send its whole storage and NumPy has no bfloat16.
    host = tensor.detach().cpu().contiguous()
    data = host.reshape(-1).view(torch.uint8).numpy().tobytes() if host.numel() else b""
    return [
        torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)
        for shape, dtype, data in control.gather(label, (tuple(host.shape), host.dtype, data))
    ]


def reduce(label: str, tensor: Tensor, operation: Any) -> Tensor:
    """All-reduce through the hosts.

    The mean of integers is a float. Lightning divides by the mean row count, so rounding it would skew every metric.
    """
    name = "sum" if operation is None else str(getattr(operation, "name", operation)).lower().rpartition(".")[2]
    values = torch.stack(_gather(label, tensor))
    if name in ("mean", "avg"):
        result = values.double().mean(0).to(tensor.dtype if tensor.is_floating_point() else torch.float32)
    elif name in ("sum", "max", "min", "product"):
        result = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}[name](values, 0)  # type: ignore[operator]
    else:
        raise ConfigurationError(f"Cannot reduce with {operation!r}. Use mean, sum, max, min or product.")
    return result.to(tensor.device)


class AllGather(torch.autograd.Function):
    """Every rank's tensor, stacked. Its gradient is the sum of what all ranks found for this rank's slice."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, label: str) -> Tensor:
        parts = _gather(label, tensor)
        if len({part.shape for part in parts}) > 1:
            shapes = control.describe(tuple(part.shape) for part in parts)
            raise ConfigurationError(f"all_gather needs one shape on all ranks, but got {shapes}. Pad the tensor.")
        return torch.stack(parts).to(tensor.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.stack(_gather("the gradient of all_gather", gradient)).sum(0)
        return total[dist.get_rank()].to(gradient.device), None


def _states_on_host(tensor: Tensor, group: Any = None) -> list[Tensor]:
    parts = _gather("computing a torchmetrics metric", shards.whole_result(tensor))
    # A rank that saw no rows sends an empty float tensor, which must not change the type of the others.
    filled = next((part for part in parts if part.numel()), None)
    return [part if part.numel() or filled is None else filled[:0] for part in parts]


def _states_on_device(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return [part.to(tensor.device) for part in _states_on_host(tensor)]


def _own_state(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return [tensor]


def _own_state_on_host(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return [shards.whole_result(tensor)]


def route_metrics(module: torch.nn.Module, *, already_global: bool = False) -> None:
    """Make the module's torchmetrics gather through the hosts. Their own way loses XLA tensors without an error.

    Metrics that keep every row, such as AUROC, are then computed on the host: their shapes depend on the data, and
    XLA would compile them anew in each epoch.
    """
    for metric in module.modules():
        if isinstance(metric, Metric) and metric.dist_sync_fn is None:
            keeps_rows = any(isinstance(state, list) for state in metric.metric_state.values())
            on_host = keeps_rows and not any(True for _ in (*metric.parameters(), *metric.buffers()))
            if already_global:
                metric.dist_sync_fn = _own_state_on_host if on_host else _own_state
            else:
                metric.dist_sync_fn = _states_on_host if on_host else _states_on_device
