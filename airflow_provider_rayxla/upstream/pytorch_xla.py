"""Private names of torch-xla: setting up replication, and the pieces of a tensor on a mesh.

Other code gets those pieces from `distributed/shards.py`, which serves PyTorch's own FSDP too.
"""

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


def start_replication(local_rank: int, local_world_size: int) -> None:
    """The only way to set up collectives in a process that torch-xla did not spawn itself.

    It must come before the first call of `world_size()`, which caches its answer.
    """
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, local_world_size)


def all_devices() -> Any:
    """A mesh of one dimension over the devices of all hosts."""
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
    """Run the recorded graph, if the tensor's value is still pending."""
    if _runtime._check_tensor_need_materialization([tensor])[0]:
        torch_xla.sync()


def regions(tensor: Tensor) -> list[_Region]:
    """The offsets and sizes of the tensor's piece on each of this host's devices."""
    compute(tensor)
    # torch-xla raises an error if it is asked for the pieces while the device is still computing them.
    xm.wait_device_ops()
    (indices,) = _runtime._get_local_shard_replica_and_indices([tensor])
    return [(tuple(s.start for s in own), tuple(s.stop - s.start for s in own)) for _, own in indices]


def pieces(tensor: Tensor) -> dict[_Region, Tensor]:
    places = regions(tensor)
    (padded,) = _runtime._get_local_shards([tensor])
    return {place: data[tuple(map(slice, place[1]))] for place, (data, _) in zip(places, padded, strict=True)}


def send(host: Tensor) -> Tensor:
    """Copy a host tensor to the devices, so that each gets only its piece and none holds the whole."""
    mesh = all_devices()
    spec = xs.ShardingSpec(mesh, partition(host.shape, mesh.size())) if host.dim() else None
    sent: Any = xm.send_cpu_data_to_device(host, torch_xla.device(), spec)
    return sent[0]  # type: ignore[no-any-return]


def like(target: Tensor, source: Tensor, own: list[_Region]) -> Tensor:
    """`source` on the devices, of which only the regions in `own` are read."""
    # The regions of other hosts stay uninitialized here, and are not sent.
    host = torch.empty(target.shape, dtype=source.dtype)
    for starts, sizes in own:
        where = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        host[where] = source[where]
    return send(host)
