"""Averaging gradients through the workers' hosts, and checking the test gradient that every run sends first."""

import math

import torch
from torch import Tensor

from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.distributed.process import Place
from airflow_provider_rayxla.protocol.errors import ReplicaError


def used_anywhere(parameters: list[Tensor], of: str) -> list[Tensor]:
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


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def average_on_hosts(parameters: list[Tensor], world_size: int) -> None:
    """All-reduce the gradients over gloo. `parameters` must be what `used_anywhere` has just returned."""
    gradients = [gradient.cpu() for gradient in gradients_of(parameters)]
    real = [torch.view_as_real(gradient) if gradient.is_complex() else gradient for gradient in gradients]
    flat = torch.cat([part.reshape(-1).float() for part in real])
    control.sum_in_place(flat)
    flat /= world_size
    pieces = flat.split([part.numel() for part in real])
    for parameter, gradient, part, piece in zip(parameters, gradients, real, pieces, strict=True):
        part.copy_(piece.view(part.shape))
        parameter.grad = gradient.to(parameter.device)


def check_sum(place: Place, averaged: list[float]) -> None:
    """Rank r sent r + 1, and `averaged` is what came back. All ranks raise if any of them got a wrong value."""
    expected = place.world_size * (place.world_size + 1) / 2
    worst = max((value * place.world_size for value in averaged), key=lambda total: not math.isclose(total, expected))
    sums = control.gather("checking the gradient path", worst)
    if not all(math.isclose(total, expected, rel_tol=1e-4) for total in sums):
        raise ReplicaError(
            f"The all-reduce of gradients failed {place.gradient_path.value}: a test gradient should sum to "
            f"{expected:g}, but gave {control.describe(sums)}. The workers would train unrelated models. "
            "Run `rayxla check` on this cluster."
        )
