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

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# The kernels stay registered only while this object lives.
_library = torch.library.Library("aten", "IMPL")


def overriding(*names: str, key: str = "AutogradXLA") -> Callable[[Kernel], Kernel]:
    """The function runs in place of these operations, as "norm.Scalar". It gets the earlier kernel first.

    An operation that takes no tensor never passes autograd, and needs the `key` "XLA".
    """

    def register(kernel: Kernel) -> Kernel:
        for name in names:
            earlier = torch.library.get_kernel(operation(name), key)

            def call(keys: Any, *args: Any, earlier: Any = earlier, **kwargs: Any) -> Any:
                return kernel(partial(earlier.call_boxed, keys), *args, **kwargs)

            with warnings.catch_warnings(action="ignore"):
                _library.impl(name, call, key, with_keyset=True, allow_override=True)
        return kernel

    return register


def operation(name: str) -> Any:
    return pkgutil.resolve_name(f"torch:ops.aten.{name}" + ("" if "." in name else ".default"))
