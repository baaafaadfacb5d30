"""Telling the compiler what FSDP means for a layer: its rows stay split, and its weights are gathered in turn."""

from contextlib import ExitStack
from typing import Any

import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from airflow_provider_rayxla.upstream.pytorch_xla import AXIS

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)


class Activations:
    def __init__(self, mesh: Any) -> None:
        self.mesh, self.rows = mesh, 0

    def note(self, batch: Any, *, training: bool) -> None:
        lengths: list[int] = []
        apply_to_collection(batch, Tensor, lambda tensor: lengths.extend(tensor.shape[:1]), allow_frozen=True)
        self.rows = lengths[0] if lengths else 0
        if training and self.rows % self.mesh.size():
            # As `Placement.split_rows` does, leave such a batch whole.
            self.rows = 0

    def constrain(self, module: nn.Module, undo: ExitStack) -> None:
        for layer in module.modules():
            # Hugging Face's Conv1D is a linear layer.
            if isinstance(layer, _LAYERS) or type(layer).__name__ == "Conv1D":
                undo.enter_context(layer.register_forward_hook(_Hook(self)))

    def split(self, output: Tensor) -> Tensor:
        """Shard an output by its rows. The compiler would shard it like the weights, and reshard it at each layer."""
        leading = output.shape[:-1] if self.rows > 1 else ()
        # Time may come before the rows, or be flattened into them.
        fitting = [index for index, size in enumerate(leading) if size == self.rows]
        fitting += [0] if leading and leading[0] % self.rows == 0 else []
        if not fitting:
            return output
        spec = tuple(AXIS if index == fitting[0] else None for index in range(output.dim()))
        return xs.mark_sharding_with_gradients(output, self.mesh, spec)


class _Hook:
    """A forward hook whose copy does nothing. On a copy of the model, such as an average, it is never removed."""

    def __init__(self, activations: Activations | None = None) -> None:
        self.activations = activations

    def __reduce__(self) -> Any:
        return _Hook, ()

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if self.activations is None or not isinstance(output, Tensor) or output.device.type != "xla":
            return output
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].grad_fn is not None and output.requires_grad:
            inputs[0].register_hook(lambda gradient: _barrier(layer, gradient))
        return self.activations.split(output)


def _barrier(layer: nn.Module, gradient: Tensor) -> None:
    """Make XLA compute a layer's gradients now. It might put them off, and keep all gathered weights until then."""
    xm.optimization_barrier_([gradient, *(one.grad for one in layer.parameters() if one.grad is not None)])
