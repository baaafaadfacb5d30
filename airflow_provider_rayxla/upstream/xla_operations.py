"""The operations that torch-xla computes otherwise than PyTorch, or ends the process on, each with its correction.

`tests/strategies/test_operations.py` finds them, by running PyTorch's own samples of every operation on both. A
correction stays on the device where other operations can express it. The rest run on the host, which makes the step
wait for the device.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from airflow_provider_rayxla.upstream.xla_kernels import operation, overriding


def _on_host(names: str, when: Callable[..., bool] = lambda *args, **kwargs: True) -> None:
    """Run these operations on the host, whenever `when` is true of the arguments. Autograd follows the copies."""
    for name in names.split():

        @overriding(name)
        def kernel(stock: Any, *args: Any, name: str = name, **kwargs: Any) -> Any:
            if not when(*args, **kwargs):
                return stock(*args, **kwargs)
            device = next(
                one.device for one in tree_leaves(args) if isinstance(one, Tensor) and one.device.type == "xla"
            )
            args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
            return tree_map_only(Tensor, lambda tensor: tensor.to(device), operation(name)(*args, **kwargs))


# Activations


@overriding("elu")
def _elu(stock: Any, x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    """The gradient below zero is wrong, also for SELU and CELU."""
    return torch.where(x > 0, x, alpha * torch.expm1(x.clamp(max=0) * input_scale)) * scale


@overriding("celu")
def _celu(stock: Any, x: Tensor, alpha: Any = 1.0) -> Any:
    return _elu(stock, x, alpha, 1, 1 / alpha)


@overriding("hardtanh_backward")
def _hardtanh_backward(stock: Any, gradient: Tensor, x: Tensor, low: Any, high: Any) -> Any:
    """The gradient is not zero at the two ends, as for a zero in ReLU6."""
    return gradient.masked_fill((x <= low) | (x >= high), 0)


@overriding("hardsigmoid_backward")
def _hardsigmoid_backward(stock: Any, gradient: Tensor, x: Tensor) -> Any:
    return _hardtanh_backward(stock, gradient / 6, x, -3, 3)


# Reductions


def _with_infinity(x: Tensor, result: Tensor, sign: int, dim: Any, keepdim: bool) -> Tensor:
    """A maximum starts from the lowest finite number, so that of a row of -inf is finite. Likewise for a minimum."""
    if not x.is_floating_point():
        return result
    infinity = -sign * float("inf")
    return result.masked_fill((x != infinity).sum(dim, keepdim) == 0, infinity)


def _ordered(x: Tensor, sign: int) -> Tensor:
    """Values among which XLA finds the place of the extreme as PyTorch does, for which NaN is beyond infinity."""
    if not x.is_floating_point():
        return x
    limits = torch.finfo(x.dtype)
    return x.detach().clamp(limits.min, limits.max).masked_fill(x != x, sign * float("inf"))


def _correct_extremes(name: str, sign: int) -> None:
    @overriding(f"a{name}")
    def over_dimensions(stock: Any, x: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
        """Without a dimension, nothing is reduced."""
        if not x.dim():
            return x.clone()
        dim = dim or list(range(x.dim()))
        return _with_infinity(x, stock(x, dim, keepdim), sign, dim, keepdim)

    @overriding(name)
    def over_all(stock: Any, x: Tensor) -> Any:
        return _with_infinity(x, stock(x), sign, None, False)

    @overriding(f"{name}.dim")
    def with_places(stock: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
        values = stock(x, dim, keepdim)[0]
        return _with_infinity(x, values, sign, dim, keepdim), getattr(x, f"arg{name}")(dim, keepdim)

    @overriding(f"arg{name}")
    def place(stock: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        return stock(_ordered(x, sign), dim, keepdim)


_correct_extremes("max", 1)
_correct_extremes("min", -1)


@overriding("logsumexp")
def _logsumexp(stock: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """It is NaN if the largest value is infinite, as in a row that is masked throughout."""
    if not x.numel() or not x.is_floating_point():
        return stock(x, dim, keepdim)
    largest = x.detach().amax(dim, keepdim)
    return torch.where(largest.isinf(), largest, stock(x, dim, keepdim))


@overriding("norm.Scalar", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def _norm(stock: Any, x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Every order is taken for an exponent, infinity too."""
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@overriding("linalg_vector_norm")
def _vector_norm(stock: Any, x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """That of order -inf is a minimum."""
    result = stock(x, order, dim, keepdim, **options)
    return _with_infinity(x.abs(), result, -1, dim, keepdim) if order == -float("inf") else result


@overriding("count_nonzero", "count_nonzero.dim_IntList")
def _count_nonzero(stock: Any, x: Tensor, dim: Any = None) -> Any:
    """The count has the input's type."""
    return (x != 0).sum(dim, dtype=torch.int64)


@overriding("cummax")
def _cummax(stock: Any, x: Tensor, dim: int) -> Any:
    """Of equal values, PyTorch takes the last."""
    if not x.numel() or not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    along = _ordered(x, 1).movedim(dim, -1)
    is_record = along == stock(along, -1)[0]
    places = stock(torch.arange(along.shape[-1], device=x.device) * is_record, -1)[0].movedim(-1, dim)
    return x.gather(dim, places), places


_on_host("_pdist_forward", lambda x, p=2: p in (0, float("inf")))

# Layers and losses


@overriding("_embedding_bag_forward_only")
def _frozen_bags(stock: Any, *args: Any) -> Any:
    """The kernel for frozen weights knows only the sum. The one for trained weights is right."""
    return operation("_embedding_bag")(*args)


@overriding("batch_norm")
def _batch_norm(
    stock: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *args: Any
) -> Any:
    """The backward pass fails in evaluation mode, in which fine-tuning leaves the layers of a backbone."""
    if training or not torch.is_grad_enabled():
        return stock(x, weight, bias, mean, variance, training, *args)
    _, eps, _ = args
    normalized = (x.movedim(1, -1) - mean) * torch.rsqrt(variance + eps)
    return (normalized * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1).to(x.dtype)


@overriding("clamp_min.Tensor", "clamp_max.Tensor")
def _clamp(stock: Any, x: Tensor, limit: Tensor) -> Any:
    """It does not broadcast."""
    return stock(*torch.broadcast_tensors(x, limit))


def _is_scaled_by_a_fraction(x: Tensor, size: Any, *options: Any) -> bool:
    """The positions are computed from the rounded size, where PyTorch uses the scale."""
    scales = [option for option in options if not isinstance(option, bool)]
    return any(scale and scale * old != new for scale, old, new in zip(scales, x.shape[2:], size, strict=False))


def _is_dilated(x: Tensor, kernel: Any, stride: Any = (), padding: Any = (), dilation: Any = (), *_: Any) -> bool:
    """The backward pass ignores the dilation."""
    return any(step != 1 for step in dilation)


_on_host("upsample_nearest2d upsample_bilinear2d", _is_scaled_by_a_fraction)
_on_host("max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices", _is_dilated)
# The seventh argument is `divisor_override`.
_on_host("avg_pool2d avg_pool3d", lambda *args: len(args) > 6 and args[6] is not None)
_on_host("reflection_pad2d replication_pad1d replication_pad2d replication_pad3d", lambda x, sizes: min(sizes) < 0)
_on_host("nll_loss", lambda scores, *_: scores.dim() == 1)
_on_host("native_layer_norm roll", lambda x, *_: not x.numel())
_on_host("native_dropout_backward", lambda gradient, *_: not gradient.is_floating_point())


@overriding("pixel_shuffle")
def _pixel_shuffle(stock: Any, x: Tensor, factor: int) -> Any:
    """An input that was channels-last on the host keeps its shape."""
    *batch, channels, height, width = x.shape
    parts = x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    return parts.movedim((-4, -3), (-3, -1)).reshape(*batch, channels // factor**2, height * factor, width * factor)


@overriding("pixel_unshuffle")
def _pixel_unshuffle(stock: Any, x: Tensor, factor: int) -> Any:
    *batch, channels, height, width = x.shape
    parts = x.reshape(*batch, channels, height // factor, factor, width // factor, factor)
    return parts.movedim((-3, -1), (-4, -3)).reshape(*batch, channels * factor**2, height // factor, width // factor)


# Whole numbers, and division with rounding


def _is_whole(*operands: Any) -> bool:
    return torch.result_type(*operands) in (torch.int8, torch.int16, torch.int32, torch.int64)


@overriding("pow.Tensor_Tensor", "pow.Scalar")
def _power(stock: Any, base: Any, exponent: Tensor) -> Any:
    """-1 to a negative power is 0."""
    if not _is_whole(base, exponent):
        return stock(base, exponent)
    return torch.where((exponent < 0) & (base == -1), stock(base, -exponent), stock(base, exponent))


@overriding("remainder.Tensor", "remainder.Scalar")
def _remainder(stock: Any, x: Tensor, divisor: Any) -> Any:
    """It overflows for a divisor near the largest number of its type, as in hashing."""
    rest = torch.fmod(x, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@overriding("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
def _quotient(stock: Any, x: Any, divisor: Any, *, rounding_mode: str | None = "floor") -> Any:
    """Whole numbers are divided as float32, so a timestamp or an id above 2^24 loses its last digits."""
    if rounding_mode is None:
        return x / divisor
    if not isinstance(x, Tensor) or x.device.type != "xla":
        x = torch.as_tensor(x, dtype=torch.result_type(x, divisor)).to(divisor.device)
    multiple = x - (x % divisor if rounding_mode == "floor" else x.fmod(divisor))
    if multiple.is_floating_point():
        # 7 / 0.1 rounds up to 70, though 0.1 goes into 7 only 69 times.
        rough, exact = x / divisor, (multiple / divisor).round()
        result = torch.where(exact.isfinite(), exact, rough.floor()) if rounding_mode == "floor" else rough.trunc()
        # The gradient is zero, even for a divisor of zero.
        return torch.where(torch.zeros_like(result, dtype=torch.bool), x + divisor, result.detach())
    # Each round divides what is left, and gains about 20 bits.
    quotient = torch.zeros_like(multiple)
    for _ in range(multiple.element_size() // 3 + 2):
        quotient = quotient + ((multiple - quotient * divisor) / divisor).round().to(multiple.dtype)
    return quotient


@overriding("__rshift__.Scalar", "__rshift__.Tensor")
def _shift(stock: Any, x: Tensor, bits: Any) -> Any:
    """A negative number is rounded towards zero."""
    return torch.bitwise_right_shift(x, bits)


@overriding("cumsum", "cumprod")
def _running(stock: Any, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """The result keeps the input's type, so the running sum of a mask is never above 1."""
    is_narrow = dtype is None and not x.is_floating_point() and not x.is_complex()
    return stock(x.long() if is_narrow else x, dim, dtype=dtype)


@overriding("trace")
def _trace(stock: Any, x: Tensor) -> Any:
    """It too keeps the type."""
    return x.diagonal().sum() if x.dim() == 2 else stock(x)


@overriding("asin", "isneginf")
def _of_flags(stock: Any, x: Tensor) -> Any:
    return stock(x.float() if x.dtype == torch.bool else x)


@overriding("linspace", key="XLA")
def _linspace(stock: Any, *args: Any, **options: Any) -> Any:
    """The ends are not rounded first."""
    if options.get("dtype") is None or options["dtype"].is_floating_point:
        return stock(*args, **options)
    on_host = torch.linspace(*args, dtype=options["dtype"], device="cpu")
    return xm.send_cpu_data_to_device(on_host, options["device"])[0]  # type: ignore[index]


# Diagonals. With an offset, only those of the last two dimensions are right.


@overriding("diagonal", "diagonal_copy")
def _diagonal(stock: Any, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return stock(x.movedim((dim1, dim2), (-2, -1)), offset, -2, -1)


@overriding("diagonal_scatter")
def _diagonal_scatter(stock: Any, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return stock(x.movedim((dim1, dim2), (-2, -1)), source, offset, -2, -1).movedim((-2, -1), (dim1, dim2))


@overriding("diag_embed")
def _diag_embed(stock: Any, x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    return stock(x, offset, -2, -1).movedim((-2, -1), (dim1, dim2))


# Decompositions give other shapes for a batch, vectors of other signs, or no gradient.
_on_host("svd _linalg_svd _linalg_eigh linalg_inv_ex _linalg_slogdet slogdet logdet")
_on_host("as_strided_scatter _chunk_cat")
