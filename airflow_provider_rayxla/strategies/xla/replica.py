"""One worker's copy of a model on its XLA devices.

The strategies must be importable without torch-xla, so they do all that needs it through a `Replica`.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch_xla
from torch import Tensor, nn

from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.distributed.process import Place
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.strategies import sync_batch_norm
from airflow_provider_rayxla.strategies.xla import gradients
from airflow_provider_rayxla.strategies.xla.activations import Activations
from airflow_provider_rayxla.strategies.xla.diagnostics import Diagnostics, recorded_operations
from airflow_provider_rayxla.strategies.xla.placement import Placement, move
from airflow_provider_rayxla.upstream import pytorch, pytorch_xla, pytorch_xla_fixes, xla_bounds

_USE_ANOTHER_DEVICE = "or train with device='cpu' or 'gpu'"


class Replica:
    def __init__(self, place: Place, *, shard: bool) -> None:
        self.place = place
        self.placement = Placement(place, shard=shard)
        self.activations = Activations(self.placement.mesh)
        self.diagnostics = Diagnostics()
        self.shared_seed = 0
        self._has_buffers = False
        self._recorded = -1

    def sync(self) -> None:
        """Start running what was recorded so far, once the device has finished what it was given before."""
        torch_xla.sync()
        self._recorded = recorded_operations()

    def sync_if_recorded(self) -> None:
        """Sync only if there is something to run. A sync waits for the last step, which delays tracing the next."""
        if recorded_operations() != self._recorded:
            self.sync()

    def check_bounds(self) -> None:
        """Raise an error if an id, a label or an index has been out of range. This waits for the device."""
        self.sync_if_recorded()
        xla_bounds.check()

    def forget_bounds(self) -> None:
        xla_bounds.forget()

    def check_can_shard(self) -> None:
        if self.placement.size == 1:
            warnings.warn(
                "FSDP has one device per worker to shard over, so it saves no memory. Raise devices_per_worker.",
                stacklevel=1,
            )

    def check_optimizers(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in optimizers):
            raise ConfigurationError(
                f"SparseAdam needs sparse tensors, which XLA lacks. Use Adagrad, Adam or SGD, {_USE_ANOTHER_DEVICE}."
            )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the way out to an error which says that an operation cannot run on XLA."""
        try:
            yield
        except NotImplementedError as error:
            if "XLA' backend" not in str(error):
                raise
            raise ConfigurationError(
                f"{str(error).partition('. ')[0]}. Use dense tensors or another operation, {_USE_ANOTHER_DEVICE}."
            ) from error

    def prove_gradient_path(self) -> None:
        gradients.prove(self.placement)

    def adopt(
        self, module: nn.Module, waiting: dict[Tensor, Callable[[], Tensor]], undo: ExitStack, *, sync_norms: bool
    ) -> None:
        """Start from rank 0's weights, and move them to the device. `undo` takes back what the device needs changed.

        `waiting` computes the parameters that are on the meta device.
        """
        tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
        if any(isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer) for tensor in tensors):
            raise ConfigurationError("The model has lazy layers without weights. Run one batch through it in setup().")
        self.shared_seed = control.broadcast("the seed", torch.initial_seed())
        for parameter, compute in waiting.items():
            host = compute().to(parameter.dtype)
            (first,) = control.from_rank_zero("weights", [host]) if self.place.world_size > 1 else (None,)
            pytorch.replace_content(parameter, pytorch_xla.send(host if first is None else first))
        if self.place.world_size > 1:
            tensors = [tensor for tensor in tensors if tensor.device.type != "xla" or not self.placement.shard]
            received = control.from_rank_zero("weights", [tensor.cpu() for tensor in tensors])
            for tensor, first in zip(tensors, received, strict=True):
                if first is not None:
                    tensor.data = first.to(tensor.device)
        move(module, self.placement.device)
        self.placement.lay_out(module.parameters())
        pytorch_xla_fixes.adapt(module, undo)
        if self.placement.shard:
            self.activations.constrain(module, undo)
        # On one mesh, a batch's statistics are those of all workers already.
        if sync_norms and self.place.world_size > 1 and not self.place.spans_hosts:
            sync_batch_norm.synchronize(undo)
        else:
            pytorch_xla_fixes.correct_running_variances(module, undo)
        self._has_buffers = next(module.buffers(), None) is not None

    def begin(self, module: nn.Module, seed: int, stage: str) -> None:
        """Share the buffers and seed the device, before a training batch or a whole pass of another stage."""
        if stage != "train":
            self.sync()
        if self._has_buffers:
            gradients.share_buffers(self.placement, list(module.buffers()))
        torch_xla.manual_seed(seed)

    def after_backward(self, module: nn.Module, batch: str, *, average: bool) -> None:
        parameters: list[Tensor] = list(module.parameters())
        if average:
            gradients.average(self.placement, parameters, batch)
        else:
            self.placement.lay_out(parameter.grad for parameter in parameters if parameter.grad is not None)
            self.end_step()

    def end_step(self) -> None:
        self.sync()
        self.diagnostics.step_ends()

    def mean_loss(self, loss: Tensor) -> Tensor:
        return gradients.mean_loss(self.placement, loss)

    def release(self, module: nn.Module) -> None:
        """Bring the model back to the CPU, unsplit and with its tied weights still tied."""
        self.sync()
        module.zero_grad()
        move(module, torch.device("cpu"))
