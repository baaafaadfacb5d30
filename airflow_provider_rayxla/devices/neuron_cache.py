"""Freeing the locks that killed jobs leave in Neuron's compile cache.

A process that compiles a graph holds `<graph>.lock`, and all others wait for it without limit. The file is empty, so it
does not name its holder. A lock that is in use must stay, because in a directory its holder fails if it is gone. So
workers keep rewriting a marker file while their node runs the compiler. A lock is stale if the marker has not changed
between two sweeps that both saw the lock.
"""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_provider_rayxla.protocol.errors import StoreError

if TYPE_CHECKING:
    from airflow_provider_rayxla.store.backends.base import Entry
    from airflow_provider_rayxla.store.backends.storage import Storage

_COMPILER = b"neuronx-cc"
_MARK_SECONDS = 15
# Two minutes, which leaves a holder the time to upload its graph after the compiler has ended.
_MARKS_PER_SWEEP = 8


def compile_cache_of(store_root: str) -> str | None:
    # Neuron reads no gs:// URI.
    return None if store_root.startswith("gs://") else f"{store_root}/compiled"


def compiler_runs() -> bool:
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            # It is a script, so its interpreter may come first.
            if any(word.rpartition(b"/")[2] == _COMPILER for word in file.read_bytes().split(b"\0")[:2]):
                return True
    return False


class CompileLocks:
    def __init__(self, storage: Storage, cache: str) -> None:
        self.storage, self.cache, self.mark = storage, cache, f"{cache}/compiling"
        self._locks: set[Entry] = set()
        self._marked: Entry | None = None

    def mark_if_compiling(self) -> None:
        if compiler_runs():
            self.storage.write(self.mark, secrets.token_hex(8).encode())

    def sweep(self) -> None:
        """Remove the locks that the last sweep saw too, unless a worker of any job has compiled since."""
        locks = {entry for entry in self.storage.list(f"{self.cache}/") if entry.uri.endswith(".lock")}
        marked = self.storage.stat(self.mark)
        stale = locks & self._locks if marked == self._marked else set()
        for lock in stale:
            # Another node may have freed it just now, and a waiting worker taken it.
            if (now := self.storage.stat(lock.uri)) and int(now.modified) == int(lock.modified):
                self.storage.delete([lock.uri])
                print(f"[rayxla] Removed {lock.uri}, which a killed job left behind.", flush=True)
        self._locks, self._marked = locks, marked

    def watch(self, *, sweeping: bool) -> None:
        for turn in count():
            try:
                self.mark_if_compiling()
                if sweeping and turn % _MARKS_PER_SWEEP == 0:
                    self.sweep()
            except (StoreError, OSError):
                # While the store is down no worker can write the marker, so an unchanged one proves nothing.
                self._locks = set()
            time.sleep(_MARK_SECONDS)
