"""`sync_batchnorm=True` without CUDA: the workers exchange each layer's statistics through their hosts."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from airflow_provider_rayxla.distributed.values import AllGather
from airflow_provider_rayxla.upstream import pytorch

_STOCK_BATCH_NORM = nn.functional.batch_norm


def _global_batch_norm(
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
        return _STOCK_BATCH_NORM(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels_last = input.movedim(1, -1).float()
    rows = channels_last.reshape(-1, input.shape[1])
    own = rows.mean(0)
    statistics = torch.stack([own, (rows - own).square().mean(0), torch.full_like(own, len(rows))])
    means, variances, counts = AllGather.apply(statistics, "sync_batchnorm").unbind(1)  # type: ignore[no-untyped-call]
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
    """Until `undo` is closed, batch norm in training uses the statistics of all ranks' rows."""
    pytorch.replace_batch_norm(_global_batch_norm, undo)
