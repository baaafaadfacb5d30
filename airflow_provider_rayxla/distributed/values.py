"""Reducing and gathering logged values through the hosts."""

from typing import Any

import torch
from torch import Tensor

from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.errors import ConfigurationError


def _gather(label: str, tensor: Tensor) -> list[Tensor]:
    # The tensor is sent as bytes, because pickling a view would send its whole storage and NumPy has no bfloat16.
    host = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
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
        return total[process.current().rank].to(gradient.device), None
