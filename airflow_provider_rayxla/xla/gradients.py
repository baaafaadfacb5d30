"""The paths by which the workers' gradients and buffers meet, and the proof that they do."""

import math

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

from airflow_provider_rayxla.devices.base import GradientPath
from airflow_provider_rayxla.xla import control
from airflow_provider_rayxla.xla.gradient_check import check_sum
from airflow_provider_rayxla.xla.placement import Placement

_BUCKET_MB = 50


def _used_anywhere(parameters: list[Tensor], of: str) -> list[Tensor]:
    """The parameters that have a gradient on some rank, given a zero one where this rank did not use them.

    One that no rank used keeps None, so that the optimizer skips it as it would in a single process.
    """
    own = sum(1 << index for index, parameter in enumerate(parameters) if parameter.grad is not None)
    anywhere = 0
    for mask in control.gather(f"averaging the gradients of {of}", own):
        anywhere |= mask
    used = [parameter for index, parameter in enumerate(parameters) if anywhere >> index & 1]
    for parameter in used:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return used


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _average_on_host(parameters: list[Tensor], world_size: int) -> None:
    torch_xla.sync()
    gradients = [gradient.cpu() for gradient in _gradients(parameters)]
    real = [torch.view_as_real(gradient) if gradient.is_complex() else gradient for gradient in gradients]
    flat = torch.cat([part.reshape(-1).float() for part in real])
    control.sum_in_place(flat)
    flat /= world_size
    pieces = flat.split([part.numel() for part in real])
    for parameter, gradient, part, piece in zip(parameters, gradients, real, pieces, strict=True):
        part.copy_(piece.view(part.shape))
        parameter.grad = gradient.to(parameter.device)


def average(placement: Placement, parameters: list[Tensor], of: str) -> None:
    """Leave the mean over all workers in every `.grad`. On one mesh the compiler has done that already."""
    place = placement.place
    if (
        place.world_size > 1
        and place.gradient_path is not GradientPath.MESH
        and (used := _used_anywhere(parameters, of))
    ):
        if place.gradient_path is GradientPath.HOST:
            _average_on_host(used, place.world_size)
        else:
            # Last layers first and in buckets, as torch-xla's own reduction does on Neuron.
            xm.all_reduce_bucketized_gradients(_gradients(used)[::-1], 1 / place.world_size, None, False, _BUCKET_MB)
    placement.lay_out(_gradients(parameters))


def share_buffers(placement: Placement, buffers: list[Tensor]) -> None:
    """Give every worker rank 0's buffers, as PyTorch's DDP does before each forward pass."""
    place = placement.place
    if not buffers or place.world_size == 1 or place.gradient_path is GradientPath.MESH:
        return
    with torch.no_grad():
        if place.gradient_path is GradientPath.COLLECTIVE:
            # The rank enters as data, not as a constant, so that all ranks compile the same graph.
            is_first = torch.tensor(place.rank == 0).to(placement.device)
            values = [torch.where(is_first, buffer, torch.zeros_like(buffer)) for buffer in buffers]
            values = [value if value.is_floating_point() else value.int() for value in values]
            xm.all_reduce(xm.REDUCE_SUM, values, pin_layout=False)
            for buffer, value in zip(buffers, values, strict=True):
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
