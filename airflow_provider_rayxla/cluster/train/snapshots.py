"""A checkpoint's content, copied to the host in a form that opens anywhere with `weights_only=True`."""

import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict

from airflow_provider_rayxla.protocol.errors import ConfigurationError

_PLAIN = (str, int, float, bool, bytes, type(None))


def _copy_if_portable(value: Any, path: str) -> Any:
    kind = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    # Not left to torch.load alone: what other libraries allow-listed in this process would not load in a bare one.
    if kind.__module__.partition(".")[0] in ("torch", "collections", "builtins"):
        buffer = io.BytesIO()
        with suppress(pickle.PickleError, AttributeError, TypeError, RuntimeError):
            torch.save(value, buffer)
            return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    advice = (
        "Pass a name or plain values instead, or leave it out with save_hyperparameters(ignore=[...])."
        if "hyper_parameters" in path
        else "Return only tensors and plain values from state_dict and on_save_checkpoint."
    )
    raise ConfigurationError(
        f"{path} cannot be saved in a portable checkpoint: it is {kind.__module__}.{kind.__qualname__}. {advice}"
    )


def snapshot(value: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor], path: str = "checkpoint") -> Any:
    """A deep copy, or an error that names the first thing that cannot be saved."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return copy_tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if kind in (list, tuple):
        if all(type(item) in _PLAIN for item in value):
            return kind(value)
        return kind(snapshot(item, copy_tensor, f"{path}[{index}]") for index, item in enumerate(value))
    if kind not in (dict, OrderedDict, defaultdict, AttributeDict):
        return _copy_if_portable(value, path)
    copy = OrderedDict() if kind is OrderedDict else {}
    for key, item in value.items():
        copy[snapshot(key, copy_tensor, f"a key of {path}")] = snapshot(item, copy_tensor, f"{path}[{key!r}]")
    # A state_dict carries its modules' format versions in an attribute.
    getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return copy


def check_hyperparameters(owner: Any) -> None:
    """Must run before the Trainer does, which silently drops those that cannot be pickled."""
    snapshot(dict(owner.hparams), lambda tensor: tensor, f"{type(owner).__name__}'s hyper_parameters")
