"""The tensors of a sharded checkpoint, which are read from its files only when and where they are needed."""

import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from airflow_provider_rayxla.checkpoints.checkpoint import fetch_checked, shard_uri
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.upstream.wrapper_tensor import WrapperTensor


class LocalFile:
    """A shard on this machine's disk, for as long as anything refers to this object."""

    def __init__(self, storage: Storage, uri: str, sha256: str) -> None:
        folder = node_cache.made_once("shards", sha256, lambda to: fetch_checked(storage, uri, to / "shard", sha256))
        self.path = folder / "shard"
        weakref.finalize(self, node_cache.release, folder)


_in_use: weakref.WeakValueDictionary[str, LocalFile] = weakref.WeakValueDictionary()


class ShardFiles:
    """The shards of one checkpoint, each downloaded on first use. `checksums` has each file's checksum, by its name."""

    def __init__(self, storage: Storage, checkpoint_uri: str, checksums: dict[str, str]) -> None:
        self.storage, self.uri, self.checksums = storage, checkpoint_uri, checksums
        self._files: dict[str, LocalFile] = {}

    def path(self, name: str) -> Path:
        checksum = self.checksums[name]
        file = _in_use.get(checksum) or LocalFile(self.storage, shard_uri(self.uri, name), checksum)
        self._files[name] = _in_use[checksum] = file
        return file.path


def mapped(path: Path, position: int, sizes: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    data = np.memmap(path, np.uint8, "c", position, (math.prod(sizes) * dtype.itemsize,))
    return torch.from_numpy(data).view(dtype).view(sizes)


class Stored(WrapperTensor):
    """A tensor that is still in the shard files.

    `stored[slices]` reads only that region. Any other operation reads the whole tensor, so it works wherever a tensor
    does.
    """

    _chunks: list[tuple[str, int, tuple[int, ...], tuple[int, ...]]]
    _path: Callable[[str], Path]

    def __new__(cls, described: Json, files: ShardFiles) -> Self:
        stored = cls.without_memory(described["shape"], described["dtype"])
        stored._chunks, stored._path = described["chunks"], files.path
        return stored

    def __init__(self, described: Json, files: ShardFiles) -> None:
        """There is nothing to do, because `__new__` has made the tensor."""

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_region = type(index) is tuple and len(index) == self.dim()
        if is_region and all(type(part) is slice and part.step is None for part in index):
            return self._read([range(size)[part] for size, part in zip(self.shape, index, strict=True)])
        return self._read([range(size) for size in self.shape])[index]

    def _read(self, wanted: list[range]) -> torch.Tensor:
        result = torch.empty([len(span) for span in wanted], dtype=self.dtype, device="cpu")
        for name, position, starts, sizes in self._chunks:
            into, out_of = [], []
            for span, start, size in zip(wanted, starts, sizes, strict=True):
                first, end = max(span.start, start), min(span.stop, start + size)
                into.append(slice(first - span.start, end - span.start))
                out_of.append(slice(first - start, end - start))
            if all(part.start < part.stop for part in into):
                result[tuple(into)] = mapped(self._path(name), position, sizes, self.dtype)[tuple(out_of)]
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Stored({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = apply_to_collection((args, kwargs or {}), Stored, lambda stored: stored[...])
        return func(*args, **kwargs)
