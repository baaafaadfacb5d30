"""`sync_batchnorm=True` without CUDA: the workers exchange each layer's statistics through their hosts."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from airflow_provider_rayxla.distributed.values import AllGather

_OWN_ROWS = nn.functional.batch_norm


def _all_rows(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return _OWN_ROWS(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels_last = input.movedim(1, -1).float()
    rows = channels_last.reshape(-1, input.shape[1])
    own = rows.mean(0)
    facts = torch.stack([own, (rows - own).square().mean(0), torch.full_like(own, len(rows))])
    means, variances, counts = AllGather.apply(facts, "sync_batchnorm").unbind(1)  # type: ignore[no-untyped-call]
    count = counts.detach().sum(0)
    shares = counts.detach() / count
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None:
        with torch.no_grad():
            running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
            running_var.copy_(running_var * (1 - momentum) + variance * count / (count - 1) * momentum)
    output = (channels_last - mean) * torch.rsqrt(variance + eps)
    output = output * (1 if weight is None else weight) + (0 if bias is None else bias)
    return output.movedim(-1, 1).to(input.dtype)  # type: ignore[no-any-return]


def synchronize(undo: ExitStack) -> None:
    undo.enter_context(mock.patch.object(nn.functional, "batch_norm", _all_rows))
