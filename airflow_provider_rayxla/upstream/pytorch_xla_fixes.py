"""Patches that make torch-xla behave as PyTorch does on its own devices."""

from contextlib import ExitStack, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

# Importing the last two registers their kernels.
from airflow_provider_rayxla.upstream import pytorch, xla_bounds, xla_operations  # noqa: F401
from airflow_provider_rayxla.upstream.patching import replaced

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _device_module() -> ModuleType:
    """`torch.xla`, through which activation checkpointing restores the RNG state to get the same dropout masks."""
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
    """Copies behind an optimization barrier. Without it, XLA would reuse the forward pass and save no memory."""
    copies: dict[Tensor, Tensor] = {}
    apply_to_collection(inputs, Tensor, lambda t: t.device.type == "xla" and copies.setdefault(t, t.detach().clone()))
    if copies:
        xm.optimization_barrier_(list(copies.values()))
    return apply_to_collection(
        inputs, Tensor, lambda t: copies[t].requires_grad_(t.requires_grad) if t in copies else t
    )


def _pack(kernel: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """On XLA, the kernel gives batch sizes that no recurrent layer can read. So pack the row numbers on the CPU."""
    if padded.device.type != "xla":
        return kernel(padded, lengths, batch_first)
    rows = padded.flatten(0, 1)
    places, batch_sizes = kernel(
        torch.arange(len(rows)).view(padded.shape[:2]), torch.tensor(lengths.tolist()), batch_first
    )
    return rows.index_select(0, places.to(padded.device)), batch_sizes


def _infer_without_gradients() -> None:
    """Make `inference_mode` act as `no_grad`. It skips the kernels of `xla_kernels`, and XLA cannot run under it."""

    def enter(self: Any) -> None:
        self.had_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(not self.mode)

    def leave(self: Any, *error: Any) -> None:
        torch.set_grad_enabled(self.had_gradients)

    torch.inference_mode.__enter__, torch.inference_mode.__exit__ = enter, leave  # type: ignore[method-assign]


@cache
def install() -> None:
    """Patch the process. Call this after torch-xla is imported, and before the user's code is."""
    pytorch.restore_stock_gru()
    pytorch.replace_packing(_pack)
    _infer_without_gradients()
    if not hasattr(torch, "xla"):
        pytorch.register_device_module("xla", _device_module())
        pytorch.before_recomputing(_behind_barrier)


def adapt(module: nn.Module, undo: ExitStack) -> None:
    """Switch off what XLA cannot run, for as long as the model is on the device."""
    # XLA compiles the whole step, and torch.compile's own compiler does not know the device.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            # A dense gradient moves the weights just as the sparse one would.
            undo.enter_context(replaced(layer, "sparse", False))


@cache
def _is_biased() -> bool:
    """Measure it on the device, so that a release of torch-xla which fixes the bias is not corrected twice."""
    mean, variance, values = (t.to(torch_xla.device()) for t in (torch.zeros(1), torch.ones(1), torch.eye(2)[:, :1]))
    nn.functional.batch_norm(values, mean, variance, training=True, momentum=1.0)
    return variance.item() < 0.375  # the variance of 1 and 0 is 0.25 if biased, else 0.5


def _scale_variance(layer: Any, inputs: tuple[torch.Tensor, ...], power: int) -> None:
    if layer.training and layer.track_running_stats and layer.running_var is not None and inputs:
        count = inputs[0].numel() // layer.num_features
        if count > 1:
            # A new tensor, because autograd has kept the old one.
            layer.running_var = layer.running_var * (count / (count - 1)) ** power


def _scale_down(layer: Any, inputs: Any) -> None:
    _scale_variance(layer, inputs, -1)


def _scale_up(layer: Any, inputs: Any, output: Any) -> None:
    _scale_variance(layer, inputs, 1)


def correct_running_variances(module: nn.Module, undo: ExitStack) -> None:
    """torch-xla updates a batch norm's running variance with the batch's biased variance, and PyTorch the unbiased.

    Uncorrected, a model would evaluate differently from one trained anywhere else, by a factor of (n - 1) / n for n
    values per channel. Scaling the running value down before the update and up after it scales just the batch's share.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _BATCH_NORMS)]
    if not layers or not _is_biased():
        return
    for layer in layers:
        undo.enter_context(layer.register_forward_pre_hook(_scale_down))
        # An activation checkpoint ends its recomputation with an exception, which may be raised in this layer.
        undo.enter_context(layer.register_forward_hook(_scale_up, always_call=True))
