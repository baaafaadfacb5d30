"""Reading torch's files without running anything in them: `torch.load(weights_only=True)` is the only reader.

Stock checkpoints often hold arbitrary objects among their hyperparameters, which training does not need. torch is
given an inert stand-in for each name that it does not trust. Our own checkpoints keep their objects apart, as
`pickled_objects.py` describes.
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

from airflow_provider_rayxla.checkpoints import pickled_objects
from airflow_provider_rayxla.checkpoints.checkpoint import SHARDED_SUFFIX, Checkpoint
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import FormatError, name_some
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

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


def with_objects(content: Json, code: ArchivedCode | None = None) -> Json:
    """Put a checkpoint's objects in their places. This unpickles, so call it only where its own code runs anyway."""
    entries = content.pop(pickled_objects.KEY, [])
    pickled_objects.put_back(content, entries, partial(pickled_objects.unpickle, code=code))
    return content


def _is_ours(key: Any) -> bool:
    return str(key).startswith("rayxla")


def differs_from_stock(content: Json) -> bool:
    """Whether Lightning's own entries of a file's content hold a plain form in place of an object or an array."""

    def has_tag(value: Any) -> bool:
        if isinstance(value, dict):
            return TAG in value or any(map(has_tag, value.values()))
        return type(value) in (list, tuple) and any(map(has_tag, value))

    places = (entry["place"] for entry in content.get(pickled_objects.KEY, ()))
    return any(not _is_ours(place[0]) for place in places) or any(
        has_tag(value) for key, value in content.items() if not _is_ours(key)
    )


def download(checkpoint: Checkpoint, target: Path) -> Path:
    """Write the file that stock Lightning would have saved at `target`, or in it if that is a folder."""
    name = checkpoint.uri.rpartition("/")[2]
    sharded = name.endswith(SHARDED_SUFFIX)
    if target.is_dir():
        target /= Path(name).with_suffix(".ckpt") if sharded else name
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    try:
        checkpoint.fetch(draft)
        if sharded or (checkpoint.record and checkpoint.record.has_objects):
            _write_as_stock(draft, checkpoint.uri, checkpoint.storage)
        return draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _write_as_stock(path: Path, uri: str, storage: Storage) -> None:
    """Replace a checkpoint's file by the one that Lightning would have written. Nothing is unpickled."""
    import torch

    from airflow_provider_rayxla.checkpoints.shard_reading import ShardFiles, Stored

    content = _read(path, uri, mapped=False)
    files = ShardFiles(storage, uri, content.pop(SHARDS, {}))
    for key in content:
        content[key] = _untagged(content[key], lambda one: Stored(one, files)[...], only_shards=_is_ours(key))
    entries = content.pop(pickled_objects.KEY, [])
    pickled_objects.put_back(content, [e for e in entries if not _is_ours(e["place"][0])], pickled_objects.Deferred)
    if ours := [entry for entry in entries if _is_ours(entry["place"][0])]:
        content[pickled_objects.KEY] = ours
    torch.save(content, path)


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
