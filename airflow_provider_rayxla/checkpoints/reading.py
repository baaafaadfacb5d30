"""Reading torch's files without running anything in them: `torch.load(weights_only=True)` is the only reader.

Stock checkpoints often hold arbitrary objects among their hyperparameters, which training does not need. torch is
given an inert stand-in for each name that it does not trust.
"""

import argparse
import logging
import pickle
import threading
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import FormatError, name_some
from airflow_provider_rayxla.store.backends.storage import Storage

# PyTorch keeps one list of safe globals for the whole process, so only one thread may read at a time.
_reading = threading.Lock()
TAG = "rayxla_type"
# Under this key, a sharded checkpoint's file has the checksum of each shard, by the shard's name.
SHARDS = "rayxla_shards"
OPTIMIZERS, WEIGHTS = "optimizer_states", "state_dict"


def read_tensors(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return _load(path, {})


def read_checkpoint(path: Path, uri: str, storage: Storage | None = None, lazy: tuple[str, ...] = ()) -> Json:
    """A Lightning file or a sharded one, as a dict. Objects of classes that torch does not trust are never built.

    The tensors under the keys `lazy` are read only where they are used.
    """
    from lightning_utilities.core.apply_func import apply_to_collection
    from torch import Tensor

    from airflow_provider_rayxla.checkpoints.shard_reading import ShardFiles, Stored

    mapped = WEIGHTS in lazy and zipfile.is_zipfile(path)
    content = _read(path, uri, mapped)
    if TAG in content:
        files = ShardFiles(storage or Storage(), uri, content.pop(SHARDS, {}))
        for key in content:
            read = partial(Stored, files=files) if key in lazy else lambda described: Stored(described, files)[...]
            content[key] = _untagged(content[key], read)
    if mapped:
        # A tensor that is still mapped after loading would keep the whole file on the disk.
        for key in content.keys() - lazy:
            content[key] = apply_to_collection(content[key], Tensor, Tensor.clone, allow_frozen=True)
    return content


def write_whole(path: Path, uri: str, storage: Storage) -> None:
    """Replace the file of a sharded checkpoint by the one that `checkpoint_format="file"` would have written."""
    import torch

    from airflow_provider_rayxla.checkpoints.shard_reading import ShardFiles, Stored

    content = _read(path, uri, mapped=False)
    files = ShardFiles(storage, uri, content.pop(SHARDS, {}))
    torch.save(_untagged(content, lambda described: Stored(described, files)[...], only_shards=True), path)


def _read(path: Path, uri: str, mapped: bool) -> Json:
    try:
        content = _load(path, {}, mapped)
    except pickle.UnpicklingError:
        content = _read_with_stand_ins(path, uri, mapped)
    except (RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise FormatError(f"{uri} is not a Lightning checkpoint: {str(error).partition('. ')[0]}") from None
    if not isinstance(content, dict) or "state_dict" not in content:
        raise FormatError(f"{uri} is not a Lightning checkpoint: it has no 'state_dict'.")
    return content


def tagged(kind: str, data: Any) -> Json:
    """A plain dict that stands for a sharded tensor, or for a NumPy array or Namespace, which PyTorch does not read
    safely.
    """
    return {TAG: kind, "data": data}


def _untagged(value: Any, read_shards: Callable[[Json], Any], *, only_shards: bool = False) -> Any:
    inner = partial(_untagged, read_shards=read_shards, only_shards=only_shards)
    if type(value) is tuple:
        return tuple(map(inner, value))
    if type(value) is list:
        value[:] = map(inner, value)
    elif isinstance(value, dict):
        for key in value:
            value[key] = inner(value[key])
        if value.keys() == {TAG, "data"} and value[TAG] == "shards":
            return read_shards(value["data"])
        if value.keys() == {TAG, "data"} and not only_shards:
            return value["data"].numpy() if value[TAG] == "array" else argparse.Namespace(**value["data"])
    return value


def _load(path: Path, allowed: dict[str, Any], mapped: bool = False) -> Any:
    import torch

    with _reading, torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _read_with_stand_ins(path: Path, uri: str, mapped: bool) -> Any:
    import torch

    from airflow_provider_rayxla.checkpoints import stand_ins

    try:
        with _reading:
            names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - set(stand_ins.PLAIN_DATA)
        content = _load_with(path, {name: stand_ins.for_class(name) for name in names}, mapped)
    except MemoryError:
        raise
    except Exception as error:
        # PyTorch's own message advises to switch the safe reader off. The real reason is in the error before it.
        reason = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        raise FormatError(
            f"{uri} is not a Lightning checkpoint that can be read safely: {str(reason).rstrip('.')}. If you trust it, "
            "load it yourself, remove what is neither a tensor nor a plain value, and save it again with torch.save."
        ) from None
    if names:
        logging.getLogger(__name__).warning("%s refers to code, which was left out: %s.", uri, name_some(names, 20))
    return content


def _load_with(path: Path, classes: dict[str, Any], mapped: bool) -> Any:
    from airflow_provider_rayxla.checkpoints import stand_ins

    while True:
        try:
            return _load(path, {**classes, **stand_ins.PLAIN_DATA}, mapped)
        except pickle.UnpicklingError as error:
            # PyTorch appends items only to a real list. Its error is the only way to learn that a class was a subclass
            # of list, so mark that stand-in and read again.
            refused = [kind for kind in classes.values() if f"lists, but got {kind}" in str(error)]
            if not refused or refused[0].is_list:
                raise
            refused[0].is_list = True
