"""Every operation gives on XLA the values, shapes and gradients that it gives on the host."""

import math

import pytest
import torch
from torch.nn import functional

from tests.strategies import sweep

# The samples that differ, fail or end the process without `upstream/xla_operations.py`: operation, variant, indexes.
CORRECTED = [
    ("clamp_max", "float32", [2, 4]),
    ("diag_embed", "float32", [13, 14]),
    ("diagonal", "float32", [13, 14]),
    ("diagonal_copy", "float32", [13, 14]),
    ("diagonal_scatter", "float32", [13, 14]),
    ("as_strided_scatter", "float32", [6]),
    ("nn.functional.avg_pool3d", "float32", [1, 2]),
    ("nn.functional.layer_norm", "float32", [4]),
    ("nn.functional.pad.reflect", "float32", [11]),
    ("nn.functional.pad.replicate", "float32", [11]),
    ("nn.functional.interpolate.nearest", "float32", [10, 11]),
    ("nn.functional.interpolate.bilinear", "float32", [12, 13]),
    ("nn.functional.upsample_nearest", "float32", [6, 7]),
    ("nn.functional.avg_pool2d", "float32", [0, 1]),
    ("nn.functional.max_pool3d", "float32", [223]),
    ("nn.functional.batch_norm", "float32", [1, 6]),
    ("roll", "float32", [0, 2]),
    ("svd", "float32", [35, 64]),
    ("_chunk_cat", "float32", [0, 1]),
    ("logdet", "float32", [1, 2]),
    ("norm.nuc", "float32", [1]),
    ("norm.inf", "float32", [0, 1]),
    ("amax", "float32", [4, 8]),
    ("amin", "float32", [4, 8]),
    ("count_nonzero", "float32", [0, 3]),
    ("nn.functional.nll_loss", "float32", [8, 9]),
    ("nn.functional.pdist", "float32", [4, 8]),
    ("nn.functional.pixel_unshuffle", "float32", [1]),
    ("linalg.diagonal", "float32", [13, 14]),
    ("linalg.eigh", "float32", [0, 4]),
    ("linalg.matrix_norm", "float32", [37]),
    ("linalg.slogdet", "float32", [1, 2]),
    ("linalg.inv_ex", "float32", [0, 1]),
    ("linalg.matrix_rank", "float32", [6, 22]),
    ("linalg.svd", "float32", [35, 64]),
    ("linalg.svdvals", "float32", [27, 28]),
    ("masked.amax", "float32", [38, 70]),
    ("masked.amin", "float32", [38, 70]),
    ("masked.argmax", "float32", [13, 16]),
    ("masked.argmin", "float32", [13, 16]),
    ("div.floor_rounding", "ties", [2]),
    ("masked.norm", "float32", [262]),
    ("masked.logsumexp", "float32", [48, 49]),
    ("nn.functional.hardsigmoid", "ties", [0, 2]),
    ("nn.functional.hardtanh", "ties", [1, 2]),
    ("nn.functional.relu6", "ties", [0]),
    ("linspace", "int64", [32]),
    ("__rpow__", "int64", [5]),
    ("unravel_index", "int64", [4]),
    ("native_dropout_backward", "int64", [0, 1]),
    ("asin", "bool", [0]),
    ("isneginf", "bool", [0]),
    ("nn.functional.pixel_shuffle", "frozen", [1]),
]
NAN = torch.tensor([1.0, math.nan, 2.0, math.nan])
# The samples have none of these. `x` is [1, 3, 2].
OWN_CASES = {
    "x / amax": lambda x: x / x.amax(),
    "norm": lambda x: torch.norm(x, math.inf),
    "frozen bags": lambda x: functional.embedding_bag(x.long()[None] - 1, x.detach()[:, None], mode="max") * x,
    "cummax of ties": lambda x: x.clamp(max=2).cummax(0).indices * x,
    "-1 to negative powers": lambda x: (-1) ** -x.long() * x,
    "timestamps // 60": lambda x: ((x.long() + 1_700_000_039) // 60 - 28_333_334) * x,
    "ids // ids": lambda x: ((2**62 + x.long()).div(-x.long(), rounding_mode="trunc") % 1000) * x,
    "floats // 0.1": lambda x: (x.detach() * 7 // 0.1) * x,
    "shift": lambda x: (-x.long() >> 1) * x,
    "cumsum of a mask": lambda x: (x > 0).cumsum(0) * x,
    "in inference mode": lambda x: torch.inference_mode()(lambda: (x > 0).cumsum(0))() * x.new_ones(3) + x,
    "out=": lambda x: torch.amax(x.detach(), out=x.new_empty(())) * torch.cumsum(x > 0, 0, out=x.long()) * x,
    "out=, two results": lambda x: torch.cummax(x.detach().clamp(max=2), 0, out=(x.new_empty(0), x.long()))[1] * x,
    "in place": lambda x: (x.long() + 2**40).floor_divide_(3).neg_().__irshift__(1).remainder_(1000) * x,
    "elu": lambda x: functional.elu(x - 2.5) + functional.selu(x - 2.5) + functional.celu(x - 2.5, 2),
    "elu in place": lambda x: functional.elu_(x - 2.5) + functional.celu_(x - 2.5, 2),
    "relu6 at 0": lambda x: functional.relu6(x - 2),
    "masked throughout": lambda x: x.sum() + torch.stack([(y := x.detach() - math.inf).max(), y.logsumexp(0)]),
    "maximum with NaN": lambda x: x.sum() + torch.stack([(y := NAN.to(x.device)).max(), y.argmax(), y.min(0)[1]]),
}


def outcomes(name, variant, indexes):
    return {index: outcome for index, _, outcome in sweep.outcomes(name, variant, indexes)}


@pytest.fixture
def rank(groups):
    return lambda *arguments: groups("for-samples")[1].run(*arguments)[0]


@pytest.mark.parametrize(("name", "variant", "indexes"), CORRECTED)
def test_a_corrected_sample_is_the_hosts(rank, name, variant, indexes):
    assert rank(outcomes, name, variant, lambda _: indexes) == dict.fromkeys(indexes, "same")


def value_and_gradient(name, device):
    x = torch.tensor([1.0, 3.0, 2.0]).to(device).requires_grad_()
    result = OWN_CASES[name](x)
    result.sum().backward()
    return result.detach().cpu(), x.grad.cpu()


@pytest.mark.parametrize("name", OWN_CASES)
def test_a_case_of_our_own_is_the_hosts(rank, name):
    torch.testing.assert_close(rank(value_and_gradient, name, "xla"), value_and_gradient(name, "cpu"), equal_nan=True)


@pytest.mark.long
@pytest.mark.parametrize("part", range(20))
@pytest.mark.parametrize("variant", sweep.VARIANTS)
def test_no_sample_differs_without_an_error(rank, variant, part):
    """All samples in float32, and 12 of each operation in the other variants."""

    def chosen(count):
        return range(0, count, 1 if variant == "float32" else math.ceil(count / 12) or 1)

    found = {
        (name, index): outcome
        for name in rank(sweep.names)[part::20]
        for index, outcome in rank(outcomes, name, variant, chosen).items()
    }

    assert {sample: outcome for sample, outcome in found.items() if outcome.startswith("differs")} == {}
    assert sum(outcome == "same" for outcome in found.values()) > len(found) / 2
