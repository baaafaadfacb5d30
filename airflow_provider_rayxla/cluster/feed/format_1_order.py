"""The order of runs that began under format 1, which they resume in. It must never change."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from airflow_provider_rayxla.cluster.feed.order import Rows, Source, Stretch, pieces
from airflow_provider_rayxla.protocol.dataset import Shard

_WINDOW_SHARDS = 16
_WINDOW_BYTES = 512 << 20

Window = tuple[tuple[int, int, int], ...]


def shuffled(shards: Sequence[Shard], batch: int, world: int, rank: int, key: list[int]) -> list[Stretch]:
    """Each rank takes a run of the shuffled shards, and mixes the rows of a few of them at a time."""
    sizes = [shard.rows for shard in shards]

    @lru_cache(maxsize=1)
    def mixed(window: Window) -> Rows:
        # A shard that two ranks share is permuted the same way by both, so no row is doubled.
        places = [np.random.default_rng([*key, 1, i]).permutation(sizes[i])[low:high] for i, low, high in window]
        owners = np.repeat(np.arange(len(window)), [len(part) for part in places])
        mix = np.random.default_rng([*key, 2, rank, window[0][0]]).permutation(len(owners))
        return owners[mix], np.concatenate(places)[mix]

    def stretch(window: Window) -> Stretch:
        def locate(start: int, stop: int) -> Rows:
            owners, places = mixed(window)
            return owners[start:stop], places[start:stop]

        return Stretch(
            tuple(Source(index) for index, _, _ in window), sum(high - low for _, low, high in window), locate
        )

    share = sum(sizes) // batch * batch // world
    order = np.random.default_rng([*key, 0]).permutation(len(shards)).tolist()
    own = pieces(sizes, order, rank * share, (rank + 1) * share)
    size = sum(shards[index].decoded_size for index, _, _ in own)
    count = min(len(own), max(math.ceil(len(own) / _WINDOW_SHARDS), math.ceil(size / _WINDOW_BYTES)))
    return [stretch(tuple(own[len(own) * at // count : len(own) * (at + 1) // count])) for at in range(count)]
