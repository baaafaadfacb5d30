"""PyTorch's own samples of each operation, run on XLA and on the host. These functions run on a rank."""

from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Their results are random or uninitialized.
RANDOM = """
bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place normal.number_mean uniform
rand_like randint randint_like randn randn_like pca_lowrank svd_lowrank
empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_
nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
nn.functional.feature_alpha_dropout.with_train nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
nn.functional.rrelu
"""
# Among equal values PyTorch leaves the order open, and a rounded matrix may be singular.
OPEN_ON_TIES = ("kthvalue", "msort", "topk", "triangular_solve", "linalg.")
# Some samples have a true gradient of 0, for which both sides give a magnified rounding error.
NOISY = ("cov", "native_layer_norm", "nn.functional.layer_norm")
# Large values would be sizes or overflow, and the samples' ranges have ends that a narrow type cannot hold.
LEFT_OUT = {
    "large": ("bincount", "nn.functional.one_hot", "linspace", "logspace", "arange", "repeat_interleave", "__rpow__"),
    "int32": ("arange",),
    "bool": ("arange",),
}
# Each variant changes the samples. "ties" rounds them, so that equal values, zeros and the ends of ranges occur.
# "frozen" asks for no gradient, for which some operations have another kernel.
# "large" makes the first argument too large for float32.
VARIANTS = {
    "float32": torch.float32,
    "ties": torch.float32,
    "frozen": torch.float32,
    "int64": torch.int64,
    "large": torch.int64,
    "int32": torch.int32,
    "bool": torch.bool,
}


@cache
def _operations():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [one.name, one.variant_test_name])): one for one in op_db}


def names():
    return [name for name in _operations() if name not in RANDOM.split()]


def _samples(name, variant):
    operation, dtype = _operations()[name], VARIANTS[variant]
    has_ties = variant == "ties" or not dtype.is_floating_point
    if (has_ties and name.startswith(OPEN_ON_TIES)) or name.startswith(LEFT_OUT.get(variant, ())):
        return []
    # PyTorch's list leaves out bool for some operations that take it, such as cumsum.
    if not {dtype, torch.uint8 if dtype == torch.bool else dtype} & set(operation.supported_dtypes("cpu")):
        return []
    torch.manual_seed(0)
    gradients = operation.supports_autograd and dtype in operation.supported_backward_dtypes("cpu")
    dtype = dtype if dtype in operation.supported_dtypes("cpu") else torch.uint8
    samples = list(operation.sample_inputs("cpu", dtype, requires_grad=gradients and variant in ("float32", "ties")))
    for sample in samples:
        if variant == "large":
            sample.input = tree_map_only(torch.Tensor, lambda x: x * (2**27 + 1), sample.input)
        elif variant == "bool":
            sample.input = tree_map_only(torch.Tensor, torch.Tensor.bool, sample.input)
    return samples


def _run(operation, sample, variant, device):
    """The outputs, and the gradients of a weighted sum of them."""

    def moved(tensor):
        data = tensor.detach().clone()
        if variant == "ties" and data.is_floating_point():
            data = (data / 3).round() if data.numel() and data.abs().max() > 3 else data.round()
        return data.to(device).requires_grad_(tensor.requires_grad)

    first, args, kwargs = inputs = tree_map_only(torch.Tensor, moved, (sample.input, sample.args, sample.kwargs))
    if "device" in kwargs:
        kwargs["device"] = device
    if "dropout_p" in kwargs:
        kwargs["dropout_p"] = 0.0
    if operation.name == "nn.functional.multi_head_attention_forward":
        args = (*args[:9], 0.0, *args[10:])
    outputs = [torch.as_tensor(one) for one in tree_leaves(operation(first, *args, **kwargs)) if _is_value(one)]
    leaves = [one for one in tree_leaves(inputs) if isinstance(one, torch.Tensor) and one.requires_grad]
    real = [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in outputs if one.requires_grad]
    gradients = []
    if real and leaves:
        weights = [(torch.arange(one.numel()).cos() + 2).reshape(one.shape).to(device, one.dtype) for one in real]
        found = torch.autograd.grad(real, leaves, weights, allow_unused=True)
        gradients = [torch.zeros_like(leaf) if one is None else one for leaf, one in zip(leaves, found, strict=True)]
    return {"value": [one.detach() for one in outputs], "gradient": gradients}


def _is_value(one):
    return isinstance(one, torch.Tensor | int | float | bool)


def _difference(found, expected, floor):
    for kind in ("value", "gradient"):
        if len(found[kind]) != len(expected[kind]):
            return f"{kind}: {len(found[kind])} tensors for {len(expected[kind])}"
        for one, other in zip(found[kind], expected[kind], strict=True):
            if one.shape != other.shape:
                return f"{kind}: shape {tuple(one.shape)} for {tuple(other.shape)}"
            finite = other[other.isfinite()].abs() if other.is_floating_point() else torch.ones(1)
            tolerance = {"rtol": 1e-3, "atol": floor * max(1, finite.max().item() if finite.numel() else 1)}
            try:
                torch.testing.assert_close(one.cpu(), other, equal_nan=True, **tolerance)
            except AssertionError as error:
                return f"{kind}: {' '.join(str(error).split())[:200]}"
    return None


def outcomes(name, variant, indexes=None):
    """For each sample: "same", "error: ..." or "differs: ...". Those that the host refuses are left out."""
    import torch_xla

    operation, device = _operations()[name], torch_xla.device()
    samples = _samples(name, variant)
    for index in range(len(samples)) if indexes is None else indexes(len(samples)):
        sample = samples[index]
        try:
            expected = _run(operation, sample, variant, "cpu")
            expected = tree_map_only(torch.Tensor, torch.Tensor.to_dense, expected)
        except Exception:
            continue
        try:
            found = _run(operation, sample, variant, device)
            torch_xla.sync()
            difference = _difference(found, expected, 2e-3 if name in NOISY else 1e-4)
            outcome = f"differs: {difference}" if difference else "same"
        except Exception as error:
            outcome = f"error: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        found = None
        yield index, sample, outcome
