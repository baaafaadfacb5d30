"""Copying an attribute of the user's model, so that a step can change it and leave the original as it was."""

import copy
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

# What is nested more deeply, or is larger, is taken for data that no step changes.
_DEPTH, _ITEMS, _ELEMENTS = 4, 1000, 1_000_000


def _is_users(kind: type) -> bool:
    package, file = kind.__module__.partition(".")[0], str(getattr(sys.modules.get(kind.__module__), "__file__", ""))
    is_ours = package == __name__.partition(".")[0] and ".archived_code." not in kind.__module__
    return not (is_ours or package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file)


def _new_generator(value: Any) -> Any:
    """A generator of the same kind that follows Python's seed. The original's state depends on its past draws."""
    seed = zlib.crc32(repr(random.getstate()).encode())
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    return (np.random.default_rng if isinstance(value, np.random.Generator) else type(value))(seed)


def small_copy(value: Any) -> Any:
    if isinstance(value, torch.nn.Parameter) or np.prod(value.shape) > _ELEMENTS:
        return value
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def copied(
    value: Any, shared: Container[int], of_tensor: Callable[[Any], Any] = small_copy, depth: int = _DEPTH
) -> Any:
    """`shared` has the ids of objects to leave as they are. Other libraries' objects are shared too."""

    def inner(item: Any) -> Any:
        return copied(item, shared, of_tensor, depth - 1)

    if isinstance(value, torch.Tensor | np.ndarray):
        return of_tensor(value) if isinstance(value, torch.Tensor) else small_copy(value)
    if not depth or id(value) in shared:
        return value
    if isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        return _new_generator(value)
    if isinstance(value, Metric):
        return copy.deepcopy(value)
    if type(value) is list and len(value) <= _ITEMS:
        return list(map(inner, value))
    if isinstance(value, list | deque) or (isinstance(value, set | dict) and len(value) <= _ITEMS):
        own = copy.copy(value)
        if isinstance(own, dict):
            dict.update(own, {key: inner(item) for key, item in dict.items(own)})
        return own
    if hasattr(value, "__dict__") and not callable(value) and _is_users(type(value)) and not hasattr(value, "__del__"):
        own = copy.copy(value)
        vars(own).update({name: inner(item) for name, item in vars(value).items()})
        return own
    return value
