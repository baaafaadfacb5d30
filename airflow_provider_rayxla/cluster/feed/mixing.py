"""How well a run can shuffle, given what its nodes can hold."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from airflow_provider_rayxla.cluster.feed import order
from airflow_provider_rayxla.cluster.feed.shard_cache import LIMIT_VARIABLE, ShardCache
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.protocol.dataset import Shard

# Room for other open files beside the shards, all of which a full shuffle keeps open at once.
_OTHER_FILES = 512
# Linux allows a process 65,530 mappings.
_MOST_SHARDS = 30_000
_LIMIT_FILES = {"memory": ("memory", ("memory.limit_in_bytes",)), "": ("", ("memory.max", "memory.high"))}


def allow_open_files(shards: int) -> bool:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = shards + _OTHER_FILES
    if soft != resource.RLIM_INFINITY and soft < wanted:
        if hard != resource.RLIM_INFINITY and hard < wanted:
            return False
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return True


def _memory(root: Path = Path("/")) -> int:
    """The host's memory, or less if a control group limits this process, as in a container."""
    limits, own = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")], root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        # Version 1 has a tree for each controller. Version 2 has one for all, and names none.
        tree, names = _LIMIT_FILES.get(controllers, ("", ()))
        group = Path(path.lstrip("/"))
        # The parents' limits count too.
        for folder, name in product((group, *group.parents), names):
            with suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / tree / folder / name).read_text()))
    return min(limits)


def room_on_this_node(cache: ShardCache) -> int:
    """Rows that are read at random must stay in memory too, unless the cache's size was chosen by hand."""
    return cache.limit() if os.environ.get(LIMIT_VARIABLE) else min(cache.limit(), _memory() // 2)


def best_for(shards: Sequence[Shard], room: int, workers_on_node: int) -> Mixing:
    size, rows = sum(shard.decoded_size for shard in shards), sum(shard.rows for shard in shards)
    if size <= room and len(shards) <= _MOST_SHARDS and allow_open_files(len(shards)):
        return Mixing(window_rows=None)
    # Each worker holds two windows: the one in use, and the next one, which is being downloaded.
    fitting = room // (2 * workers_on_node) * rows // size
    return Mixing(max(1, min(fitting, order.SHARDS_IN_A_WINDOW * max(shard.rows for shard in shards))))


def narrowest(choices: Sequence[Mixing]) -> Mixing:
    return min(choices, key=lambda mixing: mixing.window_rows or float("inf"))
