"""Putting models, batches and optimizer state on a worker's devices, and getting them back."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from airflow_provider_rayxla.distributed import control, shards
from airflow_provider_rayxla.distributed.process import Place
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.upstream import pytorch, pytorch_xla
from airflow_provider_rayxla.upstream.pytorch_xla import AXIS


def move(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)` as it is on CUDA: each parameter stays the same object, with its hooks and attributes.

    Between the CPU and XLA, PyTorch would make new ones, which no optimizer, list or tied layer knows of.
    """
    for parameter in module.parameters():
        if parameter.device.type != device.type:
            pytorch.replace_content(
                parameter, shards.whole(parameter) if device.type == "cpu" else parameter.detach().to(device)
            )
    buffers = [
        (owner, name, tensor)
        for owner in module.modules()
        for name, tensor in owner.named_buffers(recurse=False, remove_duplicate=False)
    ]
    module.to(device)
    successors: dict[Tensor, Tensor] = {}
    for owner, name, old in buffers:
        setattr(owner, name, successors.setdefault(old, getattr(owner, name)))


class Placement:
    """With several devices, batches are split by rows over one mesh. With `shard`, so are the parameters."""

    def __init__(self, place: Place, *, shard: bool) -> None:
        self.place = place
        self.device = torch_xla.device()
        self.mesh: Any = None
        self.size = 1
        if place.spmd:
            self.size = xr.global_runtime_device_count()
            self.mesh = pytorch_xla.all_devices()
        self.shard = shard and self.size > 1

    def _partition(self, tensor: Tensor) -> tuple[str | None, ...]:
        return pytorch_xla.partition(tensor.shape, self.size) if self.shard else (None,) * tensor.dim()

    def lay_out(self, tensors: Iterable[Tensor]) -> None:
        """Give parameters, their gradients or their optimizer state their layout. Equal shapes get equal layouts."""
        if self.size == 1:
            return
        for tensor in tensors:
            if tensor.dim():
                xs.mark_sharding(tensor, self.mesh, self._partition(tensor))

    def lay_out_state(self, optimizer: torch.optim.Optimizer) -> None:
        self.lay_out(
            value
            for parameter, state in optimizer.state.items()
            for value in state.values()
            if isinstance(value, Tensor) and value.device == parameter.device and value.shape == parameter.shape
        )

    def send_own_rows(self, batch: Any) -> Any:
        """On a mesh over several hosts, make each host's rows one global batch. Elsewhere, do nothing."""
        if not self.place.spans_hosts:
            return batch
        # A scalar has no rows to split, so all hosts must bring the same one.
        facts: list[Any] = []
        apply_to_collection(batch, Tensor, lambda t: facts.append(tuple(t.shape) if t.dim() else t.item()))
        control.agree("their batches' shapes or scalars", facts, "On one mesh all hosts must pad to the same shape.")
        return apply_to_collection(batch, Tensor, self._send_rows)

    def _send_rows(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            return tensor
        devices = self.size // self.place.world_size
        if len(tensor) % devices:
            raise ConfigurationError(
                f"A worker's batch of {len(tensor)} rows does not divide over its {devices} devices. "
                "Choose a batch size that does, and drop the last batch."
            )
        sharding = xs.ShardingSpec(self.mesh, (AXIS, *[None] * (tensor.dim() - 1)), minibatch=True)
        sent: Any = xm.send_cpu_data_to_device(tensor, self.device, sharding)
        return sent[0]  # type: ignore[no-any-return]

    def send_ahead(self, batch: Any) -> Any:
        """Copy a batch to the devices from a background thread. This is for a mesh on one host only.

        It avoids `.to()`, which records operations that a sync in the main thread could interrupt.
        """

        def send(tensor: Tensor) -> Tensor:
            if tensor.device.type != "cpu" or tensor.layout is not torch.strided or tensor.requires_grad:
                return tensor
            if self.size == 1:
                return xm.send_cpu_data_to_device(tensor, self.device)[0]  # type: ignore[no-any-return,index]
            if not self._divides(tensor):
                return tensor
            sharding = xs.ShardingSpec(self.mesh, (AXIS, *[None] * (tensor.dim() - 1)))
            return xm.send_cpu_data_to_device(tensor, self.device, sharding)[0]  # type: ignore[no-any-return,index]

        # Only plain containers are entered. Others, such as a packed sequence, keep some tensors on the host.
        if type(batch) is dict:
            return {key: self.send_ahead(value) for key, value in batch.items()}
        if type(batch) in (list, tuple):
            return type(batch)(map(self.send_ahead, batch))
        return send(batch) if type(batch) is Tensor else batch

    def _divides(self, tensor: Tensor) -> bool:
        return bool(tensor.dim() and len(tensor) and len(tensor) % self.size == 0)

    def check_same_rows(self, batch: Any) -> None:
        """Outside training, the hosts of one mesh each bring the whole batch, and each device takes its rows of it."""
        sums: list[Any] = []

        def note(tensor: Tensor) -> None:
            if tensor.device.type == "cpu":
                data = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data
                sums.append((tuple(tensor.shape), zlib.crc32(data)))

        apply_to_collection(batch, Tensor, note, allow_frozen=True)
        advice = "On one mesh, every host's loader must give the same rows in the same order, except in training."
        control.agree("the rows that they evaluate", zlib.crc32(repr(sums).encode()), advice)

    def split_rows(self, batch: Any, *, training: bool = False) -> Any:
        """Split a batch that is on the device. XLA pads rows that do not divide evenly, and leaves the padding out.

        In training such rows stay whole, because the compiler aborts on the gradient of an embedding of padded ids.
        """

        def split(tensor: Tensor) -> Tensor:
            if tensor.device.type == "xla" and (
                self._divides(tensor) if training else tensor.dim() and len(tensor) > 1
            ):
                xs.mark_sharding(tensor, self.mesh, (AXIS, *[None] * (tensor.dim() - 1)))
            return tensor

        if self.size > 1:
            apply_to_collection(batch, Tensor, split, allow_frozen=True)
        return batch
