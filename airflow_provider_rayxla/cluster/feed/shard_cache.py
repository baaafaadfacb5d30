"""A dataset's shards in the node's cache: decoded once, and memory-mapped by every worker.

A cached shard is an uncompressed Arrow file followed by its CRC-32.
"""

import zlib
from collections.abc import Callable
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
from airflow_provider_rayxla.store.node_cache import BoundedCache, HeldFile

LIMIT_VARIABLE = "RAYXLA_FEED_CACHE_BYTES"
_DEFAULT_LIMIT = 100 << 30
_SUFFIX = ".shard"
# Earlier releases cached shards under this suffix. They are never read, but take up room until they are evicted.
_EARLIER_SUFFIX = ".arrow"
_CHECKSUM_BYTES = 4

# A file's inode, size and modification time, none of which changes when it is renamed.
_Stamp = tuple[int, int, int]
# The cached shards that this process has written or has found intact, so that it computes each checksum only once.
_intact: dict[Path, _Stamp] = {}


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class _ChecksumWriter:
    """A file for Arrow to write to, which computes the checksum of all that is written."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.checksum = file, 0

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self.file.write(data)


def _write(table: pa.Table, path: Path) -> None:
    with path.open("wb") as file:
        sink = _ChecksumWriter(file)
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        file.write(sink.checksum.to_bytes(_CHECKSUM_BYTES))


def _is_intact(path: Path) -> bool:
    try:
        stamp = _stamp(path)
    except FileNotFoundError:
        return False
    if _intact.get(path) != stamp and path.stat().st_size > _CHECKSUM_BYTES:
        with pa.memory_map(str(path)) as file:
            data = memoryview(file.read_buffer())
            if zlib.crc32(data[:-_CHECKSUM_BYTES]) == int.from_bytes(bytes(data[-_CHECKSUM_BYTES:])):
                _intact[path] = stamp
    return _intact.get(path) == stamp


class OpenShard:
    """A shard's columns, memory-mapped. Keeping `held` here protects the file from eviction while they are in use."""

    def __init__(self, path: Path, held: HeldFile | None = None) -> None:
        self._held = held
        with pa.memory_map(str(path)) as mapped:
            data = mapped.read_buffer()
        batch = pa.ipc.open_file(data.slice(0, data.size - _CHECKSUM_BYTES)).get_batch(0)
        self.columns: dict[str, NDArray[Any] | pa.Array] = {
            name: to_numpy(column) if is_tensor_type(column.type) and not has_nulls(column) else column
            for name, column in zip(batch.column_names, batch.columns, strict=True)
        }


class ShardCache(BoundedCache):
    """Set `reserved` to the room that the files of `open_part` need for the workers' shuffle windows."""

    def __init__(self, storage: Storage) -> None:
        super().__init__("shards", (_SUFFIX, _EARLIER_SUFFIX), LIMIT_VARIABLE, _DEFAULT_LIMIT)
        self.storage = storage
        self.downloads = 0

    def open(self, shard: Shard) -> OpenShard:
        """A whole shard, which is downloaded unless the node has it."""
        name = Path(shard.uri).stem + _SUFFIX

        def download(draft: Path) -> None:
            _write(self.read(shard), draft)
            _intact[self.folder / name] = _stamp(draft)

        held = self.file(name, _is_intact, download)
        return OpenShard(held.path, held)

    def open_part(self, shard: Shard, pick: Callable[[pa.Table], NDArray[np.int64]]) -> OpenShard:
        """The rows of a shard that `pick` chooses. They are not cached, and take up disk only while they are in use."""
        table = self.read(shard)
        with self.temporary_file() as path:
            _write(table.take(pick(table)), path)
            return OpenShard(path)

    def read(self, shard: Shard) -> pa.Table:
        """Download a shard without caching it."""
        self.downloads += 1
        return read_shard(self.storage, shard)
