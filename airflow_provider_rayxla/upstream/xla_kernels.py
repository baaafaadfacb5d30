"""Putting a Python function in front of an operation on XLA tensors.

It is registered above autograd, so it is differentiated like any other code. It therefore also sees the calls of a
backward pass, but not those that torch-xla's own kernels make.
"""

import pkgutil
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_ABOVE_AUTOGRAD = "AutogradXLA"
# The kernels stay registered only while this object lives.
_library = torch.library.Library("aten", "IMPL")


def operation(name: str) -> Any:
    return pkgutil.resolve_name(f"torch:ops.aten.{name}" + ("" if "." in name else ".default"))


def _register(function: Callable[..., Any], overload: Any, key: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        _library.impl(overload, function, key, with_keyset=True, allow_override=True)


def _inputs(overload: Any) -> list[tuple[str, str]]:
    return [(one.name, str(one.type)) for one in overload._schema.arguments if not one.is_out]


def _in_place(plain: Any, keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor.copy_(plain(tensor.clone(), *args, **kwargs))


def _into(plain: Any, names: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = [kwargs.pop(name) for name in names]
    for output, result in zip(outputs, tree_leaves(plain(*args, **kwargs)), strict=True):
        (output if output.shape == result.shape else output.resize_(result.shape)).copy_(result)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _redirect_other_forms(name: str) -> None:
    """Make `x.op_()` and `op(x, out=y)` call the plain operation. Their own kernels would pass the override by."""
    plain, base = operation(name), name.partition(".")[0]
    in_place = f"__i{base[2:]}" if base.startswith("__") else f"{base}_"
    for packet in filter(None, (getattr(torch.ops.aten, one, None) for one in (base, in_place))):
        for overload in (getattr(packet, one) for one in packet.overloads()):
            if _inputs(overload) != _inputs(plain):
                continue
            if outputs := [one.name for one in overload._schema.arguments if one.is_out]:
                _register(partial(_into, plain, outputs), overload, _ABOVE_AUTOGRAD)
            elif packet is not plain.overloadpacket:
                _register(partial(_in_place, plain), overload, _ABOVE_AUTOGRAD)


def overriding(*names: str, key: str = _ABOVE_AUTOGRAD) -> Callable[[Kernel], Kernel]:
    """The function runs in place of these operations, as "norm.Scalar". It gets the earlier kernel first.

    An operation that takes no tensor never passes autograd, and needs the `key` "XLA".
    """

    def register(kernel: Kernel) -> Kernel:
        def call(earlier: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
            return kernel(partial(earlier.call_boxed, keys), *args, **kwargs)

        for name in names:
            _register(partial(call, torch.library.get_kernel(operation(name), key)), operation(name), key)
            _redirect_other_forms(name)
        return kernel

    return register
