"""Which rows a rank gets next: a pure function of the dataset, the seed, the epoch and the worker count."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from airflow_provider_rayxla.protocol.dataset import Shard

Indices = NDArray[np.int64]
Rows = tuple[Indices, Indices]

# Rows are mixed within a window of shards. It bounds what a worker needs on disk at once.
WINDOW_SHARDS = 16
WINDOW_BYTES = 512 << 20


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows of one rank. `locate` gives each row's shard and its place there, and is not called for a
    stretch that is skipped."""

    shards: tuple[int, ...]
    rows: int
    locate: Callable[[], Rows]


def _pieces(shards: Sequence[Shard], order: Sequence[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """Rows `start` to `stop` of the shards laid end to end in `order`, as (shard, from, to)."""
    pieces, offset = [], 0
    for index in order:
        low, high = max(start - offset, 0), min(stop - offset, shards[index].rows)
        if low < high:
            pieces.append((int(index), low, high))
        offset += shards[index].rows
    return pieces


def _mixed(shards: Sequence[Shard], window: list[tuple[int, int, int]], key: list[int], rank: int) -> Rows:
    # A shard that two ranks share is permuted the same way by both, so each gets a random part and no row is doubled.
    places = [np.random.default_rng([*key, 1, i]).permutation(shards[i].rows)[low:high] for i, low, high in window]
    owners = np.repeat([index for index, _, _ in window], [len(part) for part in places])
    mix = np.random.default_rng([*key, 2, rank, window[0][0]]).permutation(len(owners))
    return owners[mix], np.concatenate(places)[mix]


def shuffled(shards: Sequence[Shard], batch: int, world: int, rank: int, seed: int, epoch: int) -> list[Stretch]:
    """An epoch in random order. Each rank takes a run of the shuffled shards, so it needs only its own share."""
    key = [seed, epoch]
    share = sum(shard.rows for shard in shards) // batch * batch // world
    order = np.random.default_rng([*key, 0]).permutation(len(shards)).tolist()
    pieces = _pieces(shards, order, rank * share, (rank + 1) * share)
    size = sum(shards[index].decoded_size for index, _, _ in pieces)
    count = min(len(pieces), max(math.ceil(len(pieces) / WINDOW_SHARDS), math.ceil(size / WINDOW_BYTES)))
    windows = [pieces[len(pieces) * at // count : len(pieces) * (at + 1) // count] for at in range(count)]
    return [
        Stretch(
            tuple(index for index, _, _ in window),
            sum(high - low for _, low, high in window),
            partial(_mixed, shards, window, key, rank),
        )
        for window in windows
    ]


def _interleaved(index: int, offset: int, count: int, batch: int, world: int, rank: int) -> Rows:
    places = np.flatnonzero((offset + np.arange(count)) % batch // (batch // world) == rank)
    return np.full(len(places), index), places


def in_order(shards: Sequence[Shard], batch: int, world: int, rank: int) -> list[Stretch]:
    """An epoch in the dataset's order. The global batches are the same for every worker count."""
    own = batch // world

    def owned_before(position: int) -> int:
        return position // batch * own + min(max(position % batch - rank * own, 0), own)

    stretches, offset = [], 0
    for index, _, count in _pieces(shards, range(len(shards)), 0, sum(s.rows for s in shards) // batch * batch):
        if rows := owned_before(offset + count) - owned_before(offset):
            stretches.append(Stretch((index,), rows, partial(_interleaved, index, offset, count, batch, world, rank)))
        offset += count
    return stretches


def _run(index: int, low: int, high: int) -> Rows:
    return np.full(high - low, index), np.arange(low, high)


def between(shards: Sequence[Shard], start: int, stop: int) -> list[Stretch]:
    return [
        Stretch((index,), high - low, partial(_run, index, low, high))
        for index, low, high in _pieces(shards, range(len(shards)), start, stop)
    ]


def every_row(shards: Sequence[Shard], world: int, rank: int) -> list[Stretch]:
    """Every row for exactly one rank. The ranks' shares differ by one row at most."""
    total = sum(shard.rows for shard in shards)
    return between(shards, total * rank // world, total * (rank + 1) // world)
