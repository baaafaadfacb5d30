"""Running variances as PyTorch keeps them.

torch-xla feeds a batch's biased variance into the running one, and PyTorch the unbiased. Left alone, a model would
evaluate differently from one trained anywhere else, by a factor of (n - 1) / n for n values per channel.
"""

from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
import torch_xla
from torch import nn

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@cache
def _is_biased() -> bool:
    """Asked of the device, so that a release which mends this is not corrected twice."""
    mean, variance, values = (t.to(torch_xla.device()) for t in (torch.zeros(1), torch.ones(1), torch.eye(2)[:, :1]))
    nn.functional.batch_norm(values, mean, variance, training=True, momentum=1.0)
    return variance.item() < 0.375  # the variance of 1 and 0 is 0.25 if biased, else 0.5


def _scale(layer: Any, inputs: tuple[torch.Tensor, ...], power: int) -> None:
    if layer.training and layer.track_running_stats and layer.running_var is not None and inputs:
        count = inputs[0].numel() // layer.num_features
        if count > 1:
            # A new tensor, because autograd has kept the old one.
            layer.running_var = layer.running_var * (count / (count - 1)) ** power


def _before(layer: Any, inputs: Any) -> None:
    _scale(layer, inputs, -1)


def _after(layer: Any, inputs: Any, output: Any) -> None:
    _scale(layer, inputs, 1)


def correct(module: nn.Module, undo: ExitStack) -> None:
    """Scaling the running value down before the update and up after it scales just the batch's share."""
    layers = [layer for layer in module.modules() if isinstance(layer, _LAYERS)]
    for layer in layers if layers and _is_biased() else ():
        undo.enter_context(layer.register_forward_pre_hook(_before))
        # Always, because an activation checkpoint ends its second pass by an exception, which may come in this layer.
        undo.enter_context(layer.register_forward_hook(_after, always_call=True))
