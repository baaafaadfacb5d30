"""Decoded shards on the node's disk, shared by its workers and bounded in size."""

import fcntl
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.data.prepare.collate_columns import has_nulls
from airflow_provider_rayxla.data.schema.arrays import is_tensor_type, to_numpy
from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.node_cache import cache_folder, locked

LIMIT_VARIABLE = "RAYXLA_FEED_CACHE_BYTES"
_DEFAULT_LIMIT = 100 << 30
_LOCKS = 256
# A file is an Arrow file and its CRC-32. Those of format 1, which end in .arrow, are only ever evicted.
_SUFFIX = ".shard"
_CHECKSUM_BYTES = 4
# An eviction goes this far below the limit, so that the next downloads need no listing.
_AFTER_EVICTION = 0.9

_Stamp = tuple[Path, int, int, int]
_checked: set[_Stamp] = set()


def _stamp(path: Path) -> _Stamp:
    facts = path.stat()
    return path, facts.st_ino, facts.st_size, facts.st_mtime_ns


class _Summing:
    """A sink for Arrow that notes the checksum of what passes."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.checksum = file, 0

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self.file.write(data)


def _write(table: pa.Table, path: Path) -> None:
    with path.open("wb") as file:
        sink = _Summing(file)
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        file.write(sink.checksum.to_bytes(_CHECKSUM_BYTES))


def _is_whole(path: Path) -> bool:
    """A process checks each file once."""
    try:
        stamp = _stamp(path)
    except FileNotFoundError:
        return False
    if stamp not in _checked and stamp[2] > _CHECKSUM_BYTES:
        with pa.memory_map(str(path)) as file:
            data = memoryview(file.read_buffer())
            if zlib.crc32(data[:-_CHECKSUM_BYTES]) == int.from_bytes(bytes(data[-_CHECKSUM_BYTES:])):
                _checked.add(stamp)
    return stamp in _checked


class OpenShard:
    """A shard's columns, memory-mapped. It is safe from eviction for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        fcntl.flock(self._file, fcntl.LOCK_SH)
        with pa.memory_map(str(path)) as mapped:
            data = mapped.read_buffer()
        batch = pa.ipc.open_file(data.slice(0, data.size - _CHECKSUM_BYTES)).get_batch(0)
        self.columns: dict[str, NDArray[Any] | pa.Array] = {
            name: to_numpy(column) if is_tensor_type(column.type) and not has_nulls(column) else column
            for name, column in zip(batch.column_names, batch.columns, strict=True)
        }

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()


class ShardCache:
    """`reserved` is room that is kept free for the parts of shards in the workers' windows."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.folder = cache_folder("shards")
        self.downloads = self.listings = self.reserved = 0

    def open(self, shard: Shard) -> OpenShard:
        path = self.folder / (Path(shard.uri).stem + _SUFFIX)
        with locked(self._lock_of(path)):
            if not _is_whole(path):
                draft = self._lock_of(path).with_suffix(".partial")
                _write(self.read(shard), draft)
                self.make_room(draft.stat().st_size)
                draft.rename(path)
                _checked.add(_stamp(path))
            # The time of last use, for eviction.
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return OpenShard(path)

    def read(self, shard: Shard) -> pa.Table:
        """From the store, and not kept."""
        self.downloads += 1
        return read_shard(self.storage, shard)

    def open_part(self, shard: Shard, pick: Callable[[pa.Table], NDArray[np.int64]]) -> OpenShard:
        """Some rows of a shard, in a file that goes when they are no longer used."""
        table = self.read(shard)
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".part") as file:
            _write(table.take(pick(table)), Path(file.name))
            return OpenShard(Path(file.name))

    def _lock_of(self, path: Path) -> Path:
        # A fixed set of lock files, because removing one that another process has opened would split the lock in two.
        return self.folder / f"{int(path.stem[:4], 16) % _LOCKS}.lock"

    def _files(self) -> list[tuple[int, int, Path]]:
        self.listings += 1
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix in (_SUFFIX, ".arrow"):
                    facts = path.stat()
                    files.append((facts.st_atime_ns, facts.st_size, path))
        return sorted(files)

    def _used(self) -> int:
        """The node's running count. Files that someone else removed make it too high, until the next eviction."""
        try:
            return int((self.folder / "used").read_bytes())
        except (FileNotFoundError, ValueError):
            return sum(size for _, size, _ in self._files())

    def limit(self, used: int | None = None) -> int:
        free = shutil.disk_usage(self.folder).free
        given = os.environ.get(LIMIT_VARIABLE)
        return int(given) if given else min(_DEFAULT_LIMIT, (free + (self._used() if used is None else used)) // 2)

    def make_room(self, needed: int) -> None:
        with locked(self.folder / "used.lock"):
            used = self._used()
            room = self.limit(used) - self.reserved - needed
            (self.folder / "used").write_text(str((self._evict(room) if used > room else used) + needed))

    def _evict(self, room: int) -> int:
        """Remove the least recently used shards that no worker has open. Returns the size of the rest."""
        files = self._files()
        used = sum(size for _, size, _ in files)
        for _, size, path in files if used > room else ():
            if used <= room * _AFTER_EVICTION:
                break
            with suppress(BlockingIOError, FileNotFoundError), self._lock_of(path).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                used -= size
        return used
