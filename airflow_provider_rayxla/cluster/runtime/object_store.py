"""Large values in Ray's object store: loaded once by the driver, and shared by the workers of a node."""

import hashlib
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

from airflow_provider_rayxla.checkpoints.reading import read_tensors
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError
from airflow_provider_rayxla.protocol.model import ModelSpec, ObjectArgument
from airflow_provider_rayxla.store import object_arguments, private_views
from airflow_provider_rayxla.store.backends.base import format_bytes

_PIECE_BYTES = 256 << 20


@dataclass(frozen=True)
class _Tensor:
    """A tensor as a NumPy array of its bytes. Pickle passes an array's buffer without a copy, but not a tensor's."""

    data: Any
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Folder:
    checksum: str
    files: dict[str, list[Any]]
    # The one file that is wanted, or nothing for the whole folder.
    file: str = ""


@dataclass(frozen=True)
class _Value:
    """A pickle, and the pieces of each buffer that it leaves out. `key` names the buffers' file on a node."""

    key: str
    pickled: bytes
    buffers: list[list[Any]]
    sizes: list[int]


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def _pack(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.numel():
        return value
    data = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return _Tensor(data, str(value.dtype).removeprefix("torch."), tuple(value.shape))


def _unpack(value: Any) -> Any:
    if not isinstance(value, _Tensor):
        return value
    import torch

    return torch.from_numpy(value.data).view(getattr(torch, value.dtype)).reshape(value.shape)


def _put_pieces(data: Any) -> list[Any]:
    return [ray.put(np.asarray(data[at : at + _PIECE_BYTES])) for at in range(0, len(data), _PIECE_BYTES)]


def _read(pieces: list[Any]) -> Iterator[memoryview]:
    return (ray.get(piece).data for piece in pieces)


def put(value: Any, checksum: str) -> Any:
    """`checksum` is that of the file which gave the value."""
    buffers: list[pickle.PickleBuffer] = []
    packed = map_leaves(value, _pack) if "torch" in sys.modules else value
    pickled = cloudpickle.dumps(packed, protocol=5, buffer_callback=buffers.append)
    raw = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    sizes = [len(data) for data in raw]
    key = digest([checksum, hashlib.sha256(pickled).hexdigest(), sizes])
    return ray.put(_Value(key, pickled, [_put_pieces(data) for data in raw], sizes))


def get(reference: Any) -> Any:
    """On a worker: a value, or the path of a folder. No other worker sees what this one does to it.

    Ray's own memory is never handed out, because PyTorch writes to it even where NumPy calls it read-only.
    """
    value = ray.get(reference)
    if isinstance(value, _Value):
        buffers = private_views.own_buffers(value.key, value.sizes, map(_read, value.buffers))
        return map_leaves(pickle.loads(value.pickled, buffers=buffers), _unpack)

    def write(folder: Path) -> None:
        for name, pieces in value.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(_read(pieces))

    return str(private_views.own_folder(object_arguments.folder_key(value.checksum, value.file), write) / value.file)


def check_fits(sizes: dict[str, int]) -> None:
    """Values stay in the object store while the job runs, so all of them must fit there together."""
    here = ray.get_runtime_context().get_node_id()
    room = next(node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["NodeID"] == here)
    if sum(sizes.values()) > room:
        listed = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.items())
        raise ConfigurationError(
            f"Too large for Ray's object store, which holds {format_bytes(room)} on the driver's node: {listed}. "
            "Start the nodes with a larger --object-store-memory."
        )


def _put_folder(folder: Path, checksum: str, file: str) -> Any:
    def pieces(path: Path) -> list[Any]:
        return _put_pieces(np.memmap(path, np.uint8, mode="r")) if path.stat().st_size else []

    files = {path.relative_to(folder).as_posix(): pieces(path) for path in folder.rglob("*") if path.is_file()}
    return ray.put(_Folder(checksum, files, file))


def load_arguments(driver: Driver, model: ModelSpec) -> tuple[dict[str, Any], dict[str, ObjectArgument]]:
    """Download each object argument once. Returns the references, and the records with their checksums.

    A script gets every argument as a path.
    """
    records = model.object_args
    check_fits({f"object_args[{name!r}]": record["size"] for name, record in records.items()})
    storage, references, checked = driver.store.storage, {}, dict(records)
    for name, record in records.items():
        driver.update(phase="loading arguments", detail=f"{name} ({format_bytes(record['size'])})")
        uri, scratch = object_arguments.source_of(record), Path(tempfile.mkdtemp(prefix="rayxla-"))
        try:
            entries = object_arguments.list_files(storage, uri)
            file = object_arguments.file_name(uri)
            checksum = object_arguments.fetch(storage, uri, scratch / file, entries) if entries else None
            if "sha256" in record:
                object_arguments.check_unchanged(name, record, checksum)
            elif checksum is None or object_arguments.version_of(driver.store, uri, entries) != record["version"]:
                raise SourceError(f"object_args[{name!r}] at {uri} changed after the task looked at it. Run it again.")
            else:
                record = object_arguments.keep(driver.store, name, record, scratch / file)
            if model.script or not file:
                references[name] = _put_folder(scratch, str(checksum), file)
            else:
                references[name] = put(object_arguments.decode(uri, scratch / file, read_tensors), str(checksum))
        finally:
            shutil.rmtree(scratch)
        checked[name] = {**record, "sha256": str(checksum)}
        driver.advanced()
        say(f"Put {name} ({format_bytes(record['size'])}) in the object store.")
    return references, checked
