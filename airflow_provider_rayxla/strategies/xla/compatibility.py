"""What PyTorch code takes for granted, and torch-xla lacks or changes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch_xla.core.xla_model as xm
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.upstream import pytorch

_USE_ANOTHER_DEVICE = "or train with device='cpu' or 'gpu'"


def _device_module() -> ModuleType:
    """`torch.xla`, through which activation checkpointing winds the generator back to get the same dropout masks."""
    module = ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    return module


def _behind_barrier(inputs: Any) -> Any:
    """Copies that the compiler cannot see through. Else it would reuse the forward pass, and save no memory."""
    copies: dict[Tensor, Tensor] = {}
    apply_to_collection(inputs, Tensor, lambda t: t.device.type == "xla" and copies.setdefault(t, t.detach().clone()))
    if copies:
        xm.optimization_barrier_(list(copies.values()))
    return apply_to_collection(
        inputs, Tensor, lambda t: copies[t].requires_grad_(t.requires_grad) if t in copies else t
    )


def _pack(kernel: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """On XLA, the kernel gives batch sizes that no recurrent layer can read. So it packs only the positions."""
    if padded.device.type != "xla":
        return kernel(padded, lengths, batch_first)
    rows = padded.flatten(0, 1)
    places, batch_sizes = kernel(
        torch.arange(len(rows)).view(padded.shape[:2]), torch.tensor(lengths.tolist()), batch_first
    )
    return rows.index_select(0, places.to(padded.device)), batch_sizes


def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return torch.where(x > 0, x, alpha * torch.expm1(x.clamp(max=0) * input_scale)) * scale  # type: ignore[no-any-return]


def _mended_operations() -> torch.library.Library:
    """torch-xla gives ELU, SELU and CELU a wrong gradient below zero, and CELU a wrong value unless alpha is 1."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("elu", _elu, "AutogradXLA")
    library.impl("celu", lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha), "AutogradXLA")
    library.impl("celu_", lambda x, alpha=1.0: x.copy_(_elu(x.clone(), alpha, 1, 1 / alpha)), "AutogradXLA")
    return library


@cache
def install() -> object:
    """Once torch-xla is imported, and before the user's code is."""
    pytorch.restore_stock_gru()
    pytorch.replace_packing(_pack)
    if not hasattr(torch, "xla"):
        pytorch.register_device_module("xla", _device_module())
        pytorch.before_recomputing(_behind_barrier)
    # They last as long as this object, which the cache keeps.
    return _mended_operations()


def adapt(module: nn.Module, undo: ExitStack) -> None:
    """For as long as the model is on the device."""
    # XLA compiles the whole step, and torch.compile's own compiler does not know the device.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            # A dense gradient moves the weights just as the sparse one would.
            undo.enter_context(mock.patch.object(layer, "sparse", False))


def check_optimizers(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in optimizers):
        raise ConfigurationError(
            f"SparseAdam needs sparse tensors, which XLA lacks. Use Adagrad, Adam or SGD, {_USE_ANOTHER_DEVICE}."
        )


@contextmanager
def explaining() -> Iterator[None]:
    """Add the way out to an error which says that an operation cannot run on XLA."""
    try:
        yield
    except NotImplementedError as error:
        if "XLA' backend" not in str(error):
            raise
        raise ConfigurationError(
            f"{str(error).partition('. ')[0]}. Use dense tensors or another operation, {_USE_ANOTHER_DEVICE}."
        ) from error
