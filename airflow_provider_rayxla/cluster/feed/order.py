"""Which rows a rank gets next: a pure function of the shards' sizes, the seed, the epoch and the worker count."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from airflow_provider_rayxla.cluster.feed.permutation import Indices, Permutation
from airflow_provider_rayxla.protocol.dataset import Shard

Rows = tuple[Indices, Indices]

# A window of rows is drawn from this many shards, however small the window is.
SHARDS_IN_A_WINDOW = 128


@dataclass(frozen=True)
class Source:
    """A shard, or only its rows in the range `part`."""

    shard: int
    part: range | None = None


@dataclass(frozen=True)
class Stretch:
    """Rows that one rank reads in sequence. `locate(start, stop)` gives each row's source, and its index in that
    source.
    """

    sources: tuple[Source, ...]
    rows: int
    locate: Callable[[int, int], Rows]


def pieces(sizes: Sequence[int], order: Sequence[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """Lay sequences of these sizes end to end in `order`, and find items `start` to `stop`, as (sequence, from, to)."""
    found, offset = [], 0
    for index in order:
        low, high = max(start - offset, 0), min(stop - offset, sizes[index])
        if low < high:
            found.append((int(index), low, high))
        offset += sizes[index]
    return found


def _found(starts: Indices, rows: Indices) -> Rows:
    owners = np.searchsorted(starts, rows, side="right") - 1
    return owners, rows - starts[owners]


def _starts(sizes: Sequence[int]) -> Indices:
    return np.cumsum([0, *sizes[:-1]], dtype=np.int64)


def _in_global_order(start: int, stop: int, batch: int, world: int, rank: int) -> Indices:
    """Where a rank's rows `start` to `stop` are in the epoch, if each rank gets one slice of each global batch."""
    own, rows = batch // world, np.arange(start, stop)
    return rows if world == 1 else rows // own * batch + rank * own + rows % own


def fully_shuffled(sizes: Sequence[int], batch: int, world: int, rank: int, key: list[int]) -> list[Stretch]:
    """Any row may come at any time. The global batches are the same for every worker count."""
    mix, starts = Permutation(sum(sizes), key), _starts(sizes)

    def locate(start: int, stop: int) -> Rows:
        return _found(starts, mix[_in_global_order(start, stop, batch, world, rank)])

    return [Stretch(tuple(map(Source, range(len(sizes)))), sum(sizes) // batch * batch // world, locate)]


def _slices(sizes: Sequence[int], most: int, key: list[int]) -> list[Source]:
    """Each shard as slices of at most `most` rows, which take every nth row and are spread over the whole epoch."""
    random, timed = np.random.default_rng([*key, 0]), []
    for shard, size in enumerate(sizes):
        count = math.ceil(size / most)
        moments = (random.permutation(count) + random.random(count)) / count
        timed += [(moment, shard, range(first, size, count)) for first, moment in enumerate(moments.tolist())]
    return [Source(shard, part) for _, shard, part in sorted(timed, key=lambda entry: entry[:2])]


def _window(sources: list[Source], key: list[int]) -> Stretch:
    sizes = [len(source.part or ()) for source in sources]

    def locate(start: int, stop: int) -> Rows:
        return _found(_starts(sizes), Permutation(sum(sizes), key)[np.arange(start, stop)])

    return Stretch(tuple(sources), sum(sizes), locate)


def windowed(
    sizes: Sequence[int], batch: int, world: int, rank: int, key: list[int], window_rows: int
) -> list[Stretch]:
    """Rows are mixed within windows of about `window_rows`. Each rank reads only its own windows' shards."""
    most = max(1, math.ceil(window_rows / min(SHARDS_IN_A_WINDOW, len(sizes))))
    slices, share = _slices(sizes, most, key), sum(sizes) // batch * batch // world
    lengths = [len(source.part or ()) for source in slices]
    # Windows of one size, so that the epoch does not end on a small one.
    count, windows, offset = math.ceil(share / window_rows), {}, 0  # type: ignore[var-annotated]
    for index, low, high in pieces(lengths, range(len(slices)), rank * share, (rank + 1) * share):
        part = (slices[index].part or range(0))[low:high]
        windows.setdefault(offset * count // share, []).append(Source(slices[index].shard, part))
        offset += len(part)
    return [_window(sources, [*key, 1, rank, number]) for number, sources in windows.items()]


def _places(shift: int, find: Callable[[int, int], Indices], start: int, stop: int) -> Rows:
    places = find(start, stop) + shift
    return np.zeros_like(places), places


def in_order(shards: Sequence[Shard], batch: int, world: int, rank: int) -> list[Stretch]:
    """An epoch in the dataset's order. The global batches are the same for every worker count."""
    own, sizes = batch // world, [shard.rows for shard in shards]

    def owned_before(position: int) -> int:
        return position // batch * own + min(max(position % batch - rank * own, 0), own)

    def find(first: int, start: int, stop: int) -> Indices:
        return _in_global_order(first + start, first + stop, batch, world, rank)

    stretches, offset = [], 0
    for index, _, count in pieces(sizes, range(len(sizes)), 0, sum(sizes) // batch * batch):
        if rows := owned_before(offset + count) - owned_before(offset):
            stretches.append(
                Stretch((Source(index),), rows, partial(_places, -offset, partial(find, owned_before(offset))))
            )
        offset += count
    return stretches


def between(shards: Sequence[Shard], start: int, stop: int) -> list[Stretch]:
    return [
        Stretch((Source(index),), high - low, partial(_places, low, np.arange))
        for index, low, high in pieces([shard.rows for shard in shards], range(len(shards)), start, stop)
    ]
