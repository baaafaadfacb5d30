"""Tensors that are split over devices, be it by PyTorch's FSDP or on an XLA mesh, and this worker's pieces of them.

torch-xla and `DTensor` are imported only once a tensor of their kind turns up.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.upstream import pytorch

# Where a piece lies in the whole: its first index and its size, in each dimension.
Region = tuple[tuple[int, ...], tuple[int, ...]]


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(*region, strict=True))


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_split(tensor: Tensor) -> bool:
    if is_dtensor(tensor):
        return any(placement.is_shard() for placement in tensor.placements)  # type: ignore[attr-defined]
    if tensor.device.type != "xla" or not process.current().spmd:
        return False
    from airflow_provider_rayxla.upstream import pytorch_xla

    return pytorch_xla.is_split(tensor)


def is_shared(tensor: Tensor) -> bool:
    """Whether other workers hold pieces of it that this one lacks."""
    if is_dtensor(tensor):
        return not all(placement.is_replicate() for placement in tensor.placements)  # type: ignore[attr-defined]
    return process.current().spans_hosts and is_split(tensor)


def regions(tensor: Any) -> list[Region]:
    """The regions of this worker's pieces, without empty ones. A tensor that is not split is one piece."""
    if not is_split(tensor):
        found = [((0,) * tensor.dim(), tuple(tensor.shape))]
    elif is_dtensor(tensor):
        found = pytorch.local_chunks(tensor)
    else:
        from airflow_provider_rayxla.upstream import pytorch_xla

        found = pytorch_xla.regions(tensor)
    return [region for region in dict.fromkeys(found) if all(size > 0 for size in region[1])]


def pieces(tensor: Any) -> dict[Region, Tensor]:
    """This worker's pieces on the CPU. They may share memory with the tensor."""
    if is_dtensor(tensor):
        return dict.fromkeys(regions(tensor), tensor.detach().to_local().cpu())
    if not is_split(tensor):
        return dict.fromkeys(regions(tensor), tensor.detach().cpu())
    from airflow_provider_rayxla.upstream import pytorch_xla

    found = pytorch_xla.pieces(tensor)
    return {region: found[region] for region in regions(tensor)}


def whole(tensor: Any) -> Tensor:
    """A copy on the CPU that later steps cannot change. If it `is_shared`, all workers must ask together."""
    if is_shared(tensor):
        control.agree("the tensor that they gather", tuple(tensor.shape), "Save and broadcast on all ranks alike.")
    if is_dtensor(tensor):
        return tensor.detach().full_tensor().to("cpu", copy=True)  # type: ignore[no-any-return]
    if not is_split(tensor):
        return tensor.detach().clone() if tensor.device.type == "cpu" else tensor.detach().cpu()  # type: ignore[no-any-return]
    # The pieces are joined by hand, because `.cpu()` would compile a program for each tensor on every call.
    joined = torch.zeros(tensor.shape, dtype=tensor.dtype)
    for region, piece in pieces(tensor).items():
        joined[slices(region)] = piece
    if is_shared(tensor):
        # For each byte, every host has either zero or the true value. So the maximum is exact for every dtype.
        dist.all_reduce(joined.view(-1).view(torch.uint8), dist.ReduceOp.MAX, group=control.group())
    return joined


def whole_result(tensor: Tensor) -> Tensor:
    """`whole` for a tensor that may still be pending. XLA decides whether to split it only when it computes it."""
    if tensor.device.type == "xla" and tensor.numel() > 1 and process.current().spmd:
        from airflow_provider_rayxla.upstream import pytorch_xla

        pytorch_xla.compute(tensor)
    return whole(tensor)


def on_first_worker(tensor: Tensor) -> Tensor | None:
    """`whole` on rank 0. The other ranks give their pieces, and keep nothing."""
    if process.current().rank == 0:
        return whole(tensor)
    if is_shared(tensor):
        whole(tensor)
    return None


def like(target: Any, source: Tensor) -> Tensor:
    """`source`, split as `target` is. Only this worker's regions of it are read, by `source[slices]`."""
    if not is_split(target) or target.shape != source.shape:
        return source[...].clone()
    if not is_dtensor(target):
        from airflow_provider_rayxla.upstream import pytorch_xla

        return pytorch_xla.like(target, source, regions(target))
    from torch.distributed.tensor import DTensor

    mesh = target.device_mesh
    local = torch.empty(target.to_local().shape, dtype=source.dtype, device=mesh.device_type)
    for region in regions(target):
        local.copy_(source[slices(region)])
    return DTensor.from_local(local, mesh, target.placements, shape=target.shape, stride=target.stride())
