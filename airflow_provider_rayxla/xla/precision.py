"""`bf16-true` and `16-true` that leave labels and ids as they are.

Lightning rounds every float in a batch, so a label or an id of 1001.0 becomes 1000. Here a value is rounded only where
it meets the weights.
"""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_NOT_LAYERS = {nn.Module.__module__, nn.Sequential.__module__, nn.MSELoss.__module__}


def _is_layer_with_weights(module: nn.Module) -> bool:
    """One of PyTorch's own. A module of the user's may be handed the labels too."""
    origins = {kind.__module__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.")}
    return bool(origins - _NOT_LAYERS) and bool([*module.parameters(recurse=False), *module.buffers(recurse=False)])


class _RoundInputs:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        return apply_to_collection((args, kwargs), Tensor, lambda t: t.to(self.dtype) if t.is_floating_point() else t)


class LateRounding(HalfPrecision):
    """Autocast rounds the operands of products. Layers that it does not cover, such as norms, round their inputs."""

    def __init__(self, precision: Any, device_type: str) -> None:
        super().__init__(precision)
        self.device_type = device_type
        self.dtype = torch.bfloat16 if precision == "bf16-true" else torch.float16
        self._hooks: list[RemovableHandle] = []

    def convert_input(self, data: Any) -> Any:
        return data

    def convert_module(self, module: nn.Module) -> nn.Module:
        self.teardown()
        layers = filter(_is_layer_with_weights, module.modules())
        self._hooks = [one.register_forward_pre_hook(_RoundInputs(self.dtype), with_kwargs=True) for one in layers]
        return super().convert_module(module)

    @contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        with super().forward_context(), torch.autocast(self.device_type, dtype=self.dtype):
            yield

    def teardown(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def rounding_late(plugin: Precision, device_type: str) -> Precision:
    return LateRounding(plugin.precision, device_type) if type(plugin) is HalfPrecision else plugin
