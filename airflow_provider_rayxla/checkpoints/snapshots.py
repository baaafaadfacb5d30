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

from airflow_provider_rayxla.checkpoints.pickled_objects import Pickled, set_apart
from airflow_provider_rayxla.checkpoints.reading import tagged
from airflow_provider_rayxla.distributed import shards
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.upstream import modules
from airflow_provider_rayxla.usercode.objects import Factory

CopyTensor = Callable[[torch.Tensor, str], Any]

_PLAIN = (str, int, float, bool, bytes, type(None))
# Under these keys Lightning saves the class of the hyperparameters, which their plain form does not have.
_TYPE_PATHS = ("checkpoint['hparams_type']", "checkpoint['datamodule_hparams_type']")
_NO_PLAIN_FORM = object()


class _HostPickler(pickle.Pickler):
    """Pickles an object as it would be on the CPU, and without what a strategy has added to it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device, ("cpu",)
        if isinstance(value, torch.Tensor) and shards.is_split(value):
            raise pickle.PicklingError("it holds a tensor that is split over devices")
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            copy = shards.whole(value)
            copy = torch.nn.Parameter(copy, value.requires_grad) if isinstance(value, torch.nn.Parameter) else copy
            return copy.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if isinstance(value, torch.nn.Module) and (hooks := modules.hooks_without_strategies(value)):
            reduced: Any = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            make, arguments, state, *rest = reduced
            return make, arguments, {**state, **hooks}, *rest
        return NotImplemented


def pickle_on_host(value: Any) -> torch.Tensor:
    """The pickle as a tensor of bytes, which torch's files hold as they are."""
    buffer = io.BytesIO()
    _HostPickler(buffer).dump(value)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()


def _name_of(value: Any) -> str:
    kind = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    return f"{getattr(kind, '__module__', None) or 'builtins'}.{kind.__qualname__}"


def _plain_form(value: Any, *, is_setting: bool) -> Any:
    """Plain values for an object that only holds data."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        return omegaconf.OmegaConf.to_container(value)
    if isinstance(value, PurePath):
        return str(value)
    if type(value) in (defaultdict, AttributeDict):
        return dict(value)
    if isinstance(value, argparse.Namespace):
        return vars(value) if is_setting else tagged("namespace", vars(value))
    if is_setting and isinstance(value, enum.Enum):
        return value.value
    if is_setting and dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {"class_path": _name_of(value), "init_args": fields}
    return _NO_PLAIN_FORM


def _of_object(value: Any, copy_tensor: CopyTensor, path: str) -> Any:
    # Trying `torch.load` is not enough. Another library may have allowed a class in this process, and the file would
    # then fail to load in a process without that library.
    is_stock = _name_of(value).partition(".")[0] in ("torch", "collections", "builtins")
    if is_stock and not callable(value) and not isinstance(value, defaultdict):
        buffer = io.BytesIO()
        with suppress(pickle.PickleError, AttributeError, TypeError, RuntimeError):
            torch.save(value, buffer)
            return torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    is_setting, inner = "hyper_parameters" in path or path in _TYPE_PATHS, list[Json]()
    plain = None if path in _TYPE_PATHS else _plain_form(value, is_setting=is_setting)
    if plain is _NO_PLAIN_FORM:
        # If the key were left out, `load_from_checkpoint` would silently use the argument's default.
        plain, needed = {"class_path": _name_of(value)}, not is_setting
    else:
        plain = set_apart(snapshot(plain, copy_tensor, path), inner)
        needed = any(entry["needed"] for entry in inner)
    try:
        return Pickled(pickle_on_host(value), plain, needed)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError, NotImplementedError) as error:
        if not needed:
            return plain
        raise ConfigurationError(
            f"{path} cannot be saved: it is {_name_of(value)}, and pickle fails: {error}. "
            "Leave it out of what state_dict and on_save_checkpoint return."
        ) from None


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _PLAIN or _is_plain_scalar(key)


def _is_plain_scalar(value: Any) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biufSU"


def _is_left_out(item: Any, path: str) -> bool:
    """A scheduler's functions are built again with the scheduler, which does not load them."""
    return "scheduler" in path and "hyper_parameters" not in path and callable(item)


def snapshot(value: Any, copy_tensor: CopyTensor, path: str = "checkpoint") -> Any:
    """A deep copy, or an error that names the first thing that cannot be saved. An object becomes a `Pickled`."""
    if isinstance(value, torch.Tensor):
        return copy_tensor(value, path)
    if _is_plain_scalar(value):
        return value.item()
    kind = type(value)
    if kind in _PLAIN or kind is Pickled:
        return value
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return tagged("array", torch.from_numpy(value.copy()))
    if kind in (list, tuple):
        if all(type(item) in _PLAIN for item in value):
            return kind(value)
        return kind(snapshot(item, copy_tensor, f"{path}[{index}]") for index, item in enumerate(value))
    if kind not in (dict, OrderedDict, Factory) or not all(map(_is_plain_key, value)):
        return _of_object(value, copy_tensor, path)
    copy = OrderedDict() if kind is OrderedDict else {}
    for key, item in value.items():
        if not _is_left_out(item, path):
            copy[snapshot(key, copy_tensor, path)] = snapshot(item, copy_tensor, f"{path}[{key!r}]")
    # A state_dict carries its modules' format versions in an attribute.
    getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return copy
