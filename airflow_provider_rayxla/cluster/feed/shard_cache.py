"""Decoded shards on the node's disk, shared by its workers and bounded in size."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.rows.arrays import is_tensor_type, to_numpy
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.node_cache import cache_folder, locked

LIMIT_VARIABLE = "RAYXLA_FEED_CACHE_BYTES"
_DEFAULT_LIMIT = 100 << 30
_LOCKS = 256


class OpenShard:
    """A shard's columns, memory-mapped. It is safe from eviction for as long as this object lives."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = file
        batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        self.columns: dict[str, NDArray[Any] | pa.Array] = {
            name: to_numpy(column) if is_tensor_type(column.type) else column
            for name, column in zip(batch.column_names, batch.columns, strict=True)
        }

    def __del__(self) -> None:
        self._file.close()


class ShardCache:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.folder = cache_folder("shards")
        self.downloads = 0

    def open(self, shard: Shard) -> OpenShard:
        name = shard.uri.rpartition("/")[2].removesuffix(".parquet")
        path = self.folder / f"{name}.arrow"
        with locked(self._lock_of(path)):
            if not path.exists():
                self._make_room(shard.decoded_size)
                self._decode(shard, path)
            file = path.open("rb")
            fcntl.flock(file, fcntl.LOCK_SH)
            os.utime(path)
            return OpenShard(file, path)

    def _lock_of(self, path: Path) -> Path:
        # A fixed set of lock files, because removing one that another process has opened would split the lock in two.
        return self.folder / f"{int(path.stem[:4], 16) % _LOCKS}.lock"

    def _decode(self, shard: Shard, path: Path) -> None:
        table = read_shard(self.storage, shard).combine_chunks()
        self.downloads += 1
        draft = self._lock_of(path).with_suffix(".partial")
        with pa.ipc.new_file(str(draft), table.schema) as writer:
            writer.write_table(table)
        draft.rename(path)

    def _make_room(self, needed: int) -> None:
        """Remove the least recently used shards that no worker has open."""
        files = []
        for path in self.folder.glob("*.arrow"):
            with suppress(FileNotFoundError):
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        used = sum(size for _, size, _ in files)
        limit = os.environ.get(LIMIT_VARIABLE) or min(_DEFAULT_LIMIT, (shutil.disk_usage(self.folder).free + used) // 2)
        for _, size, path in sorted(files):
            if used + needed <= int(limit):
                return
            with suppress(BlockingIOError, FileNotFoundError), self._lock_of(path).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                used -= size
