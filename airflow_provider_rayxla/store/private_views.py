"""One copy of an object argument on a node's disk, and for each process a view whose changes no other process sees."""

import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from airflow_provider_rayxla.store import node_cache

# Each buffer starts at a multiple of this many bytes, as Arrow and vector instructions prefer.
_ALIGNMENT = 64

_Stamps = dict[Path, tuple[int, int]]
# This process's view of each shared folder, and what was in it when it was made.
_views: dict[Path, tuple[Path, _Stamps]] = {}


def own_buffers(key: str, sizes: Sequence[int], contents: Iterable[Iterable[memoryview]]) -> list[memoryview]:
    """Copy-on-write memory: the node's processes share each page until one of them writes to it.

    `contents` gives each buffer in pieces, and is read only by the first process on the node.
    """
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    if not total:
        return [memoryview(bytearray()) for _ in sizes]

    def write(folder: Path) -> None:
        with (folder / "buffers").open("wb") as file:
            for start, pieces in zip(starts, contents, strict=True):
                file.seek(start)
                file.writelines(pieces)
            file.truncate(total)

    with (node_cache.made_once("buffers", key, write) / "buffers").open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def _stamps(folder: Path) -> _Stamps:
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


def _link_or_copy(source: str, target: str) -> None:
    """Share a file as a read-only hard link. Root can write even to a read-only file, so root gets a copy."""
    Path(source).chmod(0o444)
    if os.access(source, os.W_OK):
        shutil.copyfile(source, target)
    else:
        os.link(source, target)


def own_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """This process's own folder with the files that `fill` writes, once on each node."""
    # The cache may also have "folders" from releases before 0.3. Workers could write to those, so they are not used.
    shared = node_cache.made_once("arguments", key, fill)
    # If earlier code in this process has changed its view, the caller gets a new one.
    if shared not in _views or _stamps(_views[shared][0]) != _views[shared][1]:
        view = Path(shutil.copytree(shared, node_cache.private_folder() / key, copy_function=_link_or_copy))
        _views[shared] = view, _stamps(view)
    return _views[shared][0]
