"""`torch.distributed` on XLA tensors gives what it gives on the host."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

from tests.strategies import modules, scenarios
from tests.support.ranks import RankError


def two_like(x):
    return [torch.zeros_like(x), torch.zeros_like(x)]


def written(output, collective):
    work = collective(output)
    assert work is None or work.wait()
    return output


def on_first(value):
    return None if dist.get_rank() else value


COLLECTIVES = {
    "all_reduce": lambda x: written(x.detach() * 2, dist.all_reduce),
    "all_reduce of a view": lambda x: written(x.detach() * 2, lambda y: dist.all_reduce(y[1], dist.ReduceOp.MAX)),
    "all_reduce, asynchronous": lambda x: written(x.detach().long(), lambda y: dist.all_reduce(y, async_op=True)),
    "all_reduce in a graph": lambda x: written(x * 2, dist.all_reduce),
    "broadcast": lambda x: written(x.detach().bfloat16(), lambda y: dist.broadcast(y, 1)),
    "reduce": lambda x: written(x.detach() * 2, lambda y: dist.reduce(y, 0)) * (dist.get_rank() == 0),
    "all_gather": lambda x: written(two_like(x), lambda y: dist.all_gather(y, x)),
    "all_gather_into_tensor": lambda x: written(x.new_zeros(4, 3), lambda y: dist.all_gather_into_tensor(y, x.data)),
    "gather": lambda x: written(two_like(x), lambda y: dist.gather(x, on_first(y))),
    "scatter": lambda x: written(torch.zeros_like(x), lambda y: dist.scatter(y, on_first([x, -x]))),
    "reduce_scatter": lambda x: written(torch.zeros_like(x), lambda y: dist.reduce_scatter(y, [x.detach()] * 2)),
    "reduce_scatter_tensor": lambda x: written(x.new_zeros(1, 3), lambda y: dist.reduce_scatter_tensor(y, x.detach())),
    "all_to_all_single": lambda x: written(torch.zeros_like(x), lambda y: dist.all_to_all_single(y, x)),
    "nn.all_gather": differentiable.all_gather,
    "nn.all_reduce": differentiable.all_reduce,
    "nn.broadcast": lambda x: differentiable.broadcast(x, 0),
    "nn.all_to_all_single": lambda x: differentiable.all_to_all_single(torch.zeros_like(x), x),
    "functional.all_reduce": lambda x: functional.all_reduce(x.detach(), "sum", dist.group.WORLD),
    "functional.all_gather": lambda x: functional.all_gather_tensor(x.detach(), 0, dist.group.WORLD),
    "functional.all_gather_autograd": lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD),
}


def run(name, device):
    x = (torch.arange(6.0).view(2, 3) + 10 * dist.get_rank()).to(device).requires_grad_()
    result = COLLECTIVES[name](x)
    result = torch.stack(list(result)) if isinstance(result, list | tuple) else result + 0
    if device == "xla":
        assert result.is_xla
    if name.startswith("nn.") or name.endswith(("graph", "autograd")):
        (result.square().sum() * (dist.get_rank() + 1)).backward()
    return result.detach().cpu(), None if x.grad is None else x.grad.cpu()


@pytest.mark.parametrize("name", COLLECTIVES)
def test_values_and_gradients_are_the_hosts(groups, name):
    ranks = groups("ddp-2-workers")[1]

    torch.testing.assert_close(ranks.run(run, name, "xla"), ranks.run(run, name, "cpu"))


class Contrastive(modules.Sgd):
    def training_step(self, batch):
        logits = self(batch[0])
        logits = torch.cat(differentiable.all_gather(logits)) if dist.is_initialized() else logits
        return (logits.var() - 1).square() / 5


@pytest.mark.parametrize("shape", ["ddp-2-workers", "fsdp-2-workers-of-2"])
def test_a_contrastive_loss_trains_as_in_one_process(groups, shape):
    strategy, ranks = groups(shape)

    results = ranks.run(scenarios.fit, strategy, Contrastive)

    torch.testing.assert_close(results, [scenarios.fit(None, modules.Contrastive)] * 2, atol=1e-5, rtol=0)


def test_sending_to_one_rank_is_refused(groups):
    with pytest.raises(RankError, match=r"ConfigurationError: torch\.distributed cannot send or receive"):
        groups("ddp-2-workers")[1].run(lambda: dist.isend(torch.ones(1, device="xla"), 1 - dist.get_rank()))
