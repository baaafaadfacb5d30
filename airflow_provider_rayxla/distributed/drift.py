"""Finding replicas that have drifted apart, by a digest of their weights."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from airflow_provider_rayxla.distributed import control, shards
from airflow_provider_rayxla.protocol.errors import ReplicaError, name_some

# Relative to a tensor's norm. Different processors round differently, and that adds up over a long run.
_TOLERANCE = 1e-4
_MOST_VALUES = 1 << 20


def _sums(tensor: Tensor) -> list[float]:
    # An XLA tensor is summed on the CPU, because XLA would compile a graph for each shape.
    tensor = shards.whole(tensor) if tensor.device.type == "xla" else tensor.detach()
    tensor = tensor.to_dense()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    # The stride is odd so that the sample has every column of a layer whose width is a power of two.
    sample = flat[:: len(flat) // _MOST_VALUES | 1].double()
    return torch.stack([sample.sum(), sample.abs().sum(), sample.square().sum()]).tolist()


def digest(tensors: Iterable[Tensor]) -> NDArray[np.float64]:
    """Each tensor's sum, sum of magnitudes and norm. A large tensor is sampled at even intervals."""
    sums = np.array([_sums(tensor) for tensor in tensors]).reshape(-1, 3)
    sums[:, 2] **= 0.5
    return sums


def check(module: nn.Module, step: int) -> None:
    """All ranks raise if any has other parameters than rank 0. Buffers may differ between two steps."""
    parameters = {name: parameter for name, parameter in module.named_parameters() if not shards.is_shared(parameter)}
    first, *others = control.gather("comparing the weights", digest(parameters.values()))
    for rank, other in enumerate(others, 1):
        if other.shape != first.shape:
            raise ReplicaError(f"At step {step}, rank {rank} has {len(other)} parameters and rank 0 has {len(first)}.")
        alike = (abs(other - first) <= _TOLERANCE * first[:, 2:]).all(1) | ~np.isfinite(first).all(1)
        if differing := [name for name, same in zip(parameters, np.asarray(alike), strict=True) if not same]:
            raise ReplicaError(
                f"The workers no longer train one model: at step {step}, {name_some(differing, 3)} on rank {rank} "
                "differ from rank 0's, so no checkpoint was saved. Something changes the weights or the learning rate "
                "by a rank's own data or random numbers. Share that value with self.all_gather, or use one worker."
            )
