"""A tensor that has a shape and a dtype but no memory. PyTorch offers such subclasses only through private names."""

from collections.abc import Sequence
from typing import Self

import torch


class WrapperTensor(torch.Tensor):
    """A subclass implements `__torch_dispatch__`, which receives every operation on the tensor."""

    # By default, PyTorch would convert the result of each operation to the subclass.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_memory(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
