"""`torch.distributed` on XLA tensors. Left to torch-xla, some collectives do nothing and the others fail.

Each one runs on host copies over gloo, and has ended by the time that it returns. `torch.distributed.nn` is built on
the same operations, so its gradients work too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from airflow_provider_rayxla.protocol.errors import ConfigurationError

# Each of these writes to the tensors of its first argument.
_IN_PLACE = """
allreduce_ allreduce_coalesced_ allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ reduce_ broadcast_ gather_ scatter_ alltoall_
alltoall_base_
"""
_BETWEEN_TWO = "send recv_ recv_any_source_"
_FUNCTIONAL = {
    "_c10d_functional": "all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced "
    "reduce_scatter_tensor reduce_scatter_tensor_coalesced all_to_all_single broadcast",
    "_c10d_functional_autograd": "all_gather_into_tensor reduce_scatter_tensor all_to_all_single",
}
# The kernels stay registered only while these objects live.
_libraries: list[torch.library.Library] = []


def _in_place(operation: Any, *args: Any) -> Any:
    on_host = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu().contiguous(), args)
    result = operation(*on_host)
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        dist.Work.unbox(work).wait()
    for tensor, filled in zip(tree_leaves(args[0]), tree_leaves(on_host[0]), strict=True):
        # As on other devices, autograd does not see the change.
        tensor.data.copy_(filled)
    return (args[0], work) if isinstance(result, tuple) else work


def _functional(operation: Any, *args: Any) -> Any:
    device = tree_leaves(args[0])[0].device
    result = operation(*tree_map_only(Tensor, lambda tensor: tensor.cpu().contiguous(), args))
    torch.ops._c10d_functional.wait_tensor(tree_leaves(result)[-1].detach())
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


def _between_two(*args: Any) -> None:
    raise ConfigurationError(
        "torch.distributed cannot send or receive an XLA tensor. Use a collective such as all_gather, or pass "
        "tensor.cpu()."
    )


def register(check: Callable[[], None]) -> None:
    """Call this once. `check` runs before each collective."""

    def checked(kernel: Callable[..., Any], operation: Any, *args: Any) -> Any:
        check()
        return kernel(operation, *args)

    for namespace, names in {"c10d": _IN_PLACE, **_FUNCTIONAL}.items():
        _libraries.append(torch.library.Library(namespace, "IMPL"))
        for name in names.split():
            operation = getattr(getattr(torch.ops, namespace), name).default
            kernel = _in_place if namespace == "c10d" else _functional
            _libraries[-1].impl(name, partial(checked, kernel, operation), "AutogradXLA")
    for name in _BETWEEN_TWO.split():
        _libraries[0].impl(name, _between_two, "AutogradXLA")
