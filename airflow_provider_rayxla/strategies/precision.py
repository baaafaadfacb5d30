"""`bf16-true` and `16-true` that leave labels and ids as they are.

Lightning rounds every float in a batch, so a label or an id of 1001.0 becomes 1000. Here a value is rounded only when
it enters an operation with the weights.
"""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins import HalfPrecision, Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

_NOT_LAYERS = {nn.Module.__module__, nn.Sequential.__module__, nn.MSELoss.__module__}


def _is_layer_with_weights(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own layers, with weights. A user's module may get labels among its inputs."""
    origins = {kind.__module__ for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.")}
    return bool(origins - _NOT_LAYERS) and bool([*module.parameters(recurse=False), *module.buffers(recurse=False)])


def _rounded(values: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(
        values, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )


class _RoundInputs:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        return _rounded((args, kwargs), self.dtype)


class _MatchingTypes(TorchFunctionMode):
    """Gives one type to the operands of an operation that refuses a mix, as `F.layer_norm` and `lerp` do."""

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        self.device_type, self.dtype = device_type, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            if "type" not in str(error).lower() and "autocast" not in str(error):
                raise
            name = getattr(func, "__name__", "")
            # Autocast on a GPU refuses binary cross entropy, whose labels stay as they are.
            dtype = torch.float32 if "autocast" in str(error) else self.dtype
            if name.endswith("_") and isinstance(args[0], Tensor) and args[0].is_floating_point():
                # It may write to its first operand, which therefore must not be copied.
                dtype = args[0].dtype
            args, kwargs = _rounded((args, kwargs or {}), dtype)
            with torch.autocast(self.device_type, enabled=False):
                return func(*args, **kwargs)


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
        matching = _MatchingTypes(self.device_type, self.dtype)
        with super().forward_context(), torch.autocast(self.device_type, dtype=self.dtype), matching:
            yield

    def teardown(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def rounding_late(plugin: Precision, device_type: str) -> Precision:
    return LateRounding(plugin.precision, device_type) if type(plugin) is HalfPrecision else plugin
