"""Averaging gradients and sharing buffers between XLA workers, and a test that the averaging works."""

import math

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

from airflow_provider_rayxla.devices.base import GradientPath
from airflow_provider_rayxla.distributed import control, values
from airflow_provider_rayxla.strategies.gradient_averaging import (
    average_on_hosts,
    check_sum,
    gradients_of,
    used_anywhere,
)
from airflow_provider_rayxla.strategies.xla.placement import Placement

_BUCKET_MB = 50


def average(placement: Placement, parameters: list[Tensor], of: str) -> None:
    """Leave the mean over all workers in every `.grad`. On one mesh the compiler has done that already."""
    place = placement.place
    if (
        place.world_size > 1
        and place.gradient_path is not GradientPath.MESH
        and (used := used_anywhere(parameters, of))
    ):
        if place.gradient_path is GradientPath.HOST:
            torch_xla.sync()
            average_on_hosts(used, place.world_size)
        else:
            # Last layers first and in buckets, as torch-xla's own reduction does on Neuron.
            xm.all_reduce_bucketized_gradients(gradients_of(used)[::-1], 1 / place.world_size, None, False, _BUCKET_MB)
    placement.lay_out(gradients_of(parameters))


def mean_loss(placement: Placement, loss: Tensor) -> Tensor:
    """The loss of the global batch, by the path that the gradients take."""
    place = placement.place
    if place.gradient_path is GradientPath.COLLECTIVE:
        return xm.all_reduce(xm.REDUCE_SUM, loss, scale=1 / place.world_size, pin_layout=False)  # type: ignore[return-value]
    return loss if place.spans_hosts else values.reduce("sharing the loss", loss, "mean")


def share_buffers(placement: Placement, buffers: list[Tensor]) -> None:
    """Give every worker rank 0's buffers, as PyTorch's DDP does before each forward pass."""
    place = placement.place
    if not buffers or place.world_size == 1 or place.gradient_path is GradientPath.MESH:
        return
    with torch.no_grad():
        if place.gradient_path is GradientPath.COLLECTIVE:
            # The rank enters as data, not as a constant, so that all ranks compile the same graph.
            is_first = torch.tensor(place.rank == 0).to(placement.device)
            parts = [torch.where(is_first, buffer, torch.zeros_like(buffer)) for buffer in buffers]
            parts = [value if value.is_floating_point() else value.int() for value in parts]
            xm.all_reduce(xm.REDUCE_SUM, parts, pin_layout=False)
            for buffer, value in zip(buffers, parts, strict=True):
                buffer.copy_(value)
            return
        received = control.from_rank_zero("buffers", [buffer.cpu() for buffer in buffers])
        for buffer, host in zip(buffers, received, strict=True):
            if host is not None:
                buffer.copy_(host)


def prove(placement: Placement) -> None:
    """Send a known value per rank along the path of real gradients, from batch to `.grad`, and check the sum."""
    place = placement.place
    rows = placement.size // place.world_size if place.spans_hosts else placement.size
    weight = torch.nn.Parameter(torch.ones(placement.size).to(placement.device))
    placement.lay_out([weight])
    # The rows differ too, so that a device left out within a worker shows as well.
    offsets = torch.arange(rows) - (rows - 1) / 2
    batch = (place.rank + 1 + offsets).unsqueeze(1).repeat(1, placement.size)
    batch = placement.send_own_rows(batch) if place.spans_hosts else placement.split_rows(batch.to(placement.device))
    (batch * weight).mean(0).sum().backward()
    average(placement, [weight], "the test")
    torch_xla.sync()
    check_sum(place, weight.grad.cpu().tolist() if weight.grad is not None else [math.nan])
