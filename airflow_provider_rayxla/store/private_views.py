"""One copy of an object argument on a node's disk, and for each process a view whose changes no other process sees."""

import atexit
import fcntl
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from airflow_provider_rayxla.store import node_cache

# Of each buffer's start, as Arrow and vector instructions prefer it.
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
    """A read-only file is shared. Root can write to any file, so it gets a copy."""
    Path(source).chmod(0o444)
    if os.access(source, os.W_OK):
        shutil.copyfile(source, target)
    else:
        os.link(source, target)


def _remove(view: Path, maker: int) -> None:
    # A forked process, such as a data loader's, inherits the exit handlers.
    if os.getpid() == maker:
        shutil.rmtree(view, ignore_errors=True)


def _new_view() -> Path:
    """An empty folder that is locked while this process lives. Those of processes that were killed are removed."""
    parent = node_cache.cache_folder("views")
    with node_cache.locked(parent.with_suffix(".lock")):
        for other in parent.iterdir():
            with suppress(BlockingIOError, FileNotFoundError), (other / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other, ignore_errors=True)
        view = Path(tempfile.mkdtemp(dir=parent))
        fcntl.flock(os.open(view / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    atexit.register(_remove, view, os.getpid())
    return view


def own_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """This process's own folder with the files that `fill` writes, once on each node."""
    # Not the cache's "folders", which releases before 0.3 let their workers write to.
    shared = node_cache.made_once("arguments", key, fill)
    if shared not in _views or _stamps(_views[shared][0]) != _views[shared][1]:
        view = Path(shutil.copytree(shared, _new_view() / key, copy_function=_link_or_copy))
        _views[shared] = view, _stamps(view)
    return _views[shared][0]
