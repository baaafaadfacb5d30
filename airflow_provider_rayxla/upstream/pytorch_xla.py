"""The pieces of a tensor on an XLA mesh, which torch-xla gives only under private names. `shards` is the way in."""

from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor

AXIS = "data"
_Region = tuple[tuple[int, ...], tuple[int, ...]]
_runtime: Any = torch_xla._XLAC


def all_devices() -> Any:
    count = xr.global_runtime_device_count()
    return xs.Mesh(np.arange(count), (count,), (AXIS,))


def partition(shape: torch.Size, devices: int) -> tuple[str | None, ...]:
    """Split along the largest dimension that divides evenly, else the largest; XLA pads the last piece."""
    sizes = [(size % devices == 0, size) if size >= devices else (False, 0) for size in shape]
    best = sizes.index(max(sizes)) if sizes and max(sizes)[1] else None
    return tuple(AXIS if dimension == best else None for dimension in range(len(shape)))


def is_split(tensor: Tensor) -> bool:
    return "devices=" in _runtime._get_xla_sharding_spec(tensor)


def compute(tensor: Tensor) -> None:
    if _runtime._check_tensor_need_materialization([tensor])[0]:
        torch_xla.sync()


def regions(tensor: Tensor) -> list[_Region]:
    """One for each of this host's devices."""
    compute(tensor)
    # torch-xla refuses the pieces of what is still being computed.
    xm.wait_device_ops()
    (indices,) = _runtime._get_local_shard_replica_and_indices([tensor])
    return [(tuple(s.start for s in own), tuple(s.stop - s.start for s in own)) for _, own in indices]


def pieces(tensor: Tensor) -> dict[_Region, Tensor]:
    places = regions(tensor)
    (padded,) = _runtime._get_local_shards([tensor])
    return {place: data[tuple(map(slice, place[1]))] for place, (data, _) in zip(places, padded, strict=True)}


def send(host: Tensor) -> Tensor:
    """Straight to the devices, each of which gets only its piece."""
    mesh = all_devices()
    spec = xs.ShardingSpec(mesh, partition(host.shape, mesh.size())) if host.dim() else None
    sent: Any = xm.send_cpu_data_to_device(host, torch_xla.device(), spec)
    return sent[0]  # type: ignore[no-any-return]


def like(target: Tensor, source: Tensor, own: list[_Region]) -> Tensor:
    # What other hosts hold stays unwritten, and is not sent.
    host = torch.empty(target.shape, dtype=source.dtype)
    for starts, sizes in own:
        where = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        host[where] = source[where]
    return send(host)
