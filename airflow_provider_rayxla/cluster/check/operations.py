"""The operations that common models use, run on the worker's device and on its host."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

from airflow_provider_rayxla.protocol.errors import JobFailedError

# Each gets `x` and `w`, which are 8 by 8 floats that need gradients, and `ids`, which are 8 whole numbers below 8.
Operation = Callable[[Tensor, Tensor, Tensor], Any]


def _image(x: Tensor) -> Tensor:
    return x.view(2, 2, 4, 4)


def _filters(w: Tensor) -> Tensor:
    return w[:2].reshape(2, 2, 2, 2)


def _attention(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    heads = x.view(1, 2, 4, 8)
    return nn.scaled_dot_product_attention(heads, w.view(1, 2, 4, 8), heads, is_causal=True)


def _lstm(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    return torch.lstm_cell(x, (x[:, :2], x[:, 2:4]), w, w[:, :2])[0]


def _frozen_bags(x: Tensor, w: Tensor, ids: Tensor) -> Tensor:
    return nn.embedding_bag(ids.view(2, 4), w.detach(), mode="max") * x[:2]


OPERATIONS: dict[str, Operation] = {
    "linear": lambda x, w, ids: nn.linear(x, w, w[0]),
    "einsum": lambda x, w, ids: torch.einsum("bij,bkj->bik", x.view(2, 4, 8), w.view(2, 4, 8)),
    "attention": _attention,
    "lstm": _lstm,
    "conv1d": lambda x, w, ids: nn.conv1d(x.view(2, 4, 8), w[:3].view(2, 4, 3), padding=1),
    "conv2d": lambda x, w, ids: nn.conv2d(_image(x), _filters(w), padding=1),
    "conv_transpose2d": lambda x, w, ids: nn.conv_transpose2d(_image(x), _filters(w), stride=2),
    "max_pool2d": lambda x, w, ids: nn.max_pool2d(_image(x), 3, 2, 1),
    "avg_pool2d": lambda x, w, ids: nn.avg_pool2d(_image(x), 3, 2, 1),
    "adaptive_avg_pool2d": lambda x, w, ids: nn.adaptive_avg_pool2d(_image(x), 1),
    "interpolate nearest": lambda x, w, ids: nn.interpolate(_image(x), scale_factor=2),
    "interpolate bilinear": lambda x, w, ids: nn.interpolate(_image(x), scale_factor=2, mode="bilinear"),
    "pad": lambda x, w, ids: nn.pad(_image(x), (1, 1, 1, 1), mode="reflect"),
    "batch_norm": lambda x, w, ids: nn.batch_norm(x, None, None, w[0], w[1], training=True),
    "layer_norm": lambda x, w, ids: nn.layer_norm(x, (8,), w[0], w[1]),
    "group_norm": lambda x, w, ids: nn.group_norm(_image(x), 1, w[0, :2], w[1, :2]),
    "relu": lambda x, w, ids: nn.relu(x),
    "gelu": lambda x, w, ids: nn.gelu(x),
    "silu": lambda x, w, ids: nn.silu(x),
    "elu": lambda x, w, ids: nn.elu(x),
    "softplus": lambda x, w, ids: nn.softplus(x),
    "sigmoid": lambda x, w, ids: x.sigmoid(),
    "tanh": lambda x, w, ids: x.tanh(),
    "softmax": lambda x, w, ids: x.masked_fill(w > 1, -math.inf).softmax(1),
    "logsumexp": lambda x, w, ids: x.logsumexp(1),
    "embedding": lambda x, w, ids: nn.embedding(ids, w),
    "embedding_bag": _frozen_bags,
    "one_hot": lambda x, w, ids: nn.one_hot(ids, 8) * x,
    "gather": lambda x, w, ids: x.gather(1, ids[:, None]),
    "scatter_add": lambda x, w, ids: x.scatter_add(0, ids[:, None].expand(8, 8), w),
    "indexing": lambda x, w, ids: x[ids, 1:],
    "split": lambda x, w, ids: torch.cat(x.split([1, 2, 5], 1)[::-1], 1),
    "cumsum": lambda x, w, ids: x.cumsum(1),
    "topk": lambda x, w, ids: x.topk(3).values,
    "amax": lambda x, w, ids: x / x.amax(),
    "argmax": lambda x, w, ids: x.argmax(1) * w,
    "norm": lambda x, w, ids: x.norm(dim=1) + x.norm(math.inf),
    "std": lambda x, w, ids: x.std(0),
    "clamp": lambda x, w, ids: x.clamp(-0.5, 0.5),
    "cross_entropy": lambda x, w, ids: nn.cross_entropy(x, ids, ignore_index=3, label_smoothing=0.1),
    "binary_cross_entropy_with_logits": lambda x, w, ids: nn.binary_cross_entropy_with_logits(x, (w > 0).float()),
    "mse_loss": lambda x, w, ids: nn.mse_loss(x, w),
    "smooth_l1_loss": lambda x, w, ids: nn.smooth_l1_loss(x, w),
}


def _run(operation: Operation, device: torch.device) -> list[Tensor]:
    """The result, and the gradients of a weighted sum of it."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(8, 8, generator=generator).to(device).requires_grad_() for _ in range(2))
    result = operation(x, w, torch.randint(8, (8,), generator=generator).to(device))
    weights = torch.randn(result.shape, generator=generator).to(device)
    gradients = torch.autograd.grad(result, (x, w), weights, allow_unused=True)
    return [result.detach(), *(gradient for gradient in gradients if gradient is not None)]


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest difference, relative to the largest value of its tensor."""
    if [one.shape for one in found] != [one.shape for one in expected]:
        return math.inf
    errors = [(one.cpu() - other).abs().max() / other.abs().max() for one, other in zip(found, expected, strict=True)]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def compare(device: torch.device, tolerance: float) -> str:
    """Return a sentence for the report, or raise an error that names the operations which differ."""
    found, problems = {}, {}
    for name, operation in OPERATIONS.items():
        try:
            found[name] = _run(operation, device)
        except RuntimeError as error:
            problems[name] = f"raises {str(error).partition(chr(10))[0][:100]!r}"
    if device.type == "xla":
        import torch_xla

        # One program for all, since an accelerator's compiler takes many seconds for each.
        torch_xla.sync()
    errors = {name: _error(results, _run(OPERATIONS[name], torch.device("cpu"))) for name, results in found.items()}
    problems |= {name: f"is off by {error:.1e}" for name, error in errors.items() if error > tolerance}
    if problems:
        named = "; ".join(f"{name} {problem}" for name, problem in problems.items())
        raise JobFailedError(
            f"The device computes otherwise than PyTorch on the host, with a tolerance of {tolerance:g}: {named}. "
            "Do not train a model that uses these here."
        )
    return f"{len(errors)} operations and their gradients are the host's within {max(errors.values()):.1e}."
