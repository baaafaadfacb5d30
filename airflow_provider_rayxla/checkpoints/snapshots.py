"""A checkpoint's content, copied to the host in a form that opens anywhere with `weights_only=True`."""

import argparse
import dataclasses
import enum
import io
import pickle
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict

from airflow_provider_rayxla.checkpoints.reading import tagged
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.usercode.objects import Factory

_PLAIN = (str, int, float, bool, bytes, type(None))
_MAPPINGS = (dict, OrderedDict, defaultdict, AttributeDict, Factory)
# Under these keys Lightning saves the class of the hyperparameters. We save plain values, so the keys are left out.
_TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")


def _name_of(value: Any) -> str:
    kind = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    return f"{getattr(kind, '__module__', None) or 'builtins'}.{kind.__qualname__}"


def _copy_if_portable(value: Any, path: str) -> Any:
    # Trying `torch.load` is not enough. Another library may have allowed a class in this process, and the file would
    # then fail to load in a process without that library.
    if _name_of(value).partition(".")[0] in ("torch", "collections", "builtins") and not callable(value):
        buffer = io.BytesIO()
        with suppress(pickle.PickleError, AttributeError, TypeError, RuntimeError):
            torch.save(value, buffer)
            return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    if "hyper_parameters" in path:
        # Save a description. If the key were left out, `load_from_checkpoint` would silently use the argument's
        # default.
        return {"class_path": _name_of(value)}
    raise ConfigurationError(
        f"{path} cannot be saved in a portable checkpoint: it is {_name_of(value)}. "
        "Return only tensors and plain values from state_dict and on_save_checkpoint."
    )


def _as_data(value: Any, *, is_setting: bool) -> Any:
    """Convert an object that only holds data to plain values. Arrays, and Namespaces outside the hyperparameters, are
    tagged, and get their types back when they are read.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        return omegaconf.OmegaConf.to_container(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if is_setting and isinstance(value, enum.Enum):
        return value.value
    if is_setting and dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {"class_path": _name_of(value), "init_args": fields}
    if isinstance(value, argparse.Namespace):
        return vars(value) if is_setting else tagged("namespace", vars(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return tagged("array", torch.from_numpy(value.copy()))
    return value


def _is_left_out(key: Any, item: Any, path: str) -> bool:
    """Also true of a scheduler's functions. They are built again with the scheduler, which does not load them."""
    return key in _TYPE_KEYS or ("scheduler" in path and "hyper_parameters" not in path and callable(item))


def snapshot(value: Any, copy_tensor: Callable[[torch.Tensor, str], Any], path: str = "checkpoint") -> Any:
    """A deep copy, or an error that names the first thing that cannot be saved."""
    if isinstance(value, torch.Tensor):
        return copy_tensor(value, path)
    if type(value) not in (*_PLAIN, list, tuple, dict):
        value = _as_data(value, is_setting="hyper_parameters" in path)
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        if all(type(item) in _PLAIN for item in value):
            return kind(value)
        return kind(snapshot(item, copy_tensor, f"{path}[{index}]") for index, item in enumerate(value))
    if kind not in _MAPPINGS:
        return _copy_if_portable(value, path)
    copy = OrderedDict() if kind is OrderedDict else {}
    for key, item in value.items():
        if not _is_left_out(key, item, path):
            copy[snapshot(key, copy_tensor, f"a key of {path}")] = snapshot(item, copy_tensor, f"{path}[{key!r}]")
    # A state_dict carries its modules' format versions in an attribute.
    getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return copy
