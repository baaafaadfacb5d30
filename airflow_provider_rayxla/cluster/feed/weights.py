"""`sample_weight`: an epoch has as many rows as the split, each as often as its weight says, give or take one.

Every shard gets its number of draws, and is then ordered as if those were its rows.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_provider_rayxla.cluster.feed.permutation import Indices
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.store.node_cache import cache_folder

Floats = NDArray[np.float64]

_FLOATS_AT_ONCE = 1 << 20


def running_total(values: Any, column: str) -> Floats:
    weights = np.asarray(values, np.float64)
    if len(wrong := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise DataError(
            f"sample_weight: the column {column!r} has {wrong[0]}. Weights must be finite and not negative."
        )
    return np.cumsum(weights)


def on_disk(size: int) -> Floats:
    with tempfile.TemporaryFile(dir=cache_folder("shards")) as file:
        # The room is taken by writing. A mapped file that has none kills the process with SIGBUS on a full disk.
        for start in range(0, size, _FLOATS_AT_ONCE):
            file.write(bytes(8 * min(_FLOATS_AT_ONCE, size - start)))
        file.flush()
        return np.memmap(file, np.float64, "r+", shape=size)


class Draws:
    """One epoch's draws, by systematic sampling: evenly spaced along the cumulative weights, from a random offset."""

    def __init__(self, totals: Sequence[float], count: int, key: list[int], column: str) -> None:
        ends = np.cumsum(totals)
        if not 0 < ends[-1] < np.inf:
            raise DataError(f"sample_weight: the column {column!r} sums to {ends[-1]}, so no row can be drawn.")
        self._step, shift = ends[-1] / count, np.random.default_rng([*key, 3]).random()
        until = np.clip(np.ceil(ends / ends[-1] * count - shift), 0, count).astype(np.int64)
        self.sizes: list[int] = np.diff(until, prepend=0).tolist()
        self._first = (until - self.sizes + shift) * self._step - (ends - totals)

    def rows(self, shard: int, draws: Indices, running: Floats) -> Indices:
        # Rounding must not carry a draw onto a row without weight at either end.
        at = np.clip(self._first[shard] + draws * self._step, 0, np.nextafter(running[-1], 0))
        rows: Indices = np.searchsorted(running, at, side="right")
        return rows
