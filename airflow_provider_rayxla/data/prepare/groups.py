"""Putting rows into the order in which a transform with `group_by` or `order_by` gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema.arrays import to_numpy
from airflow_provider_rayxla.data.sources.times import instants_in
from airflow_provider_rayxla.protocol.dataset import Grouping
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, did_you_mean

RowNumbers = NDArray[np.int64]

_SAMPLE_ROWS = 4096


def ranges(starts: RowNumbers, ends: RowNumbers) -> RowNumbers:
    """The numbers from each start until before its end, one range after another."""
    lengths = ends - starts
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths))


@dataclass(frozen=True)
class Groups:
    """Rows that are in order. `ids` numbers each row's group, from 0. With a lookback, `times` has each row's time."""

    ids: RowNumbers
    times: NDArray[np.int64] | None = None

    @cached_property
    def starts(self) -> RowNumbers:
        return np.flatnonzero(np.diff(self.ids, prepend=-1))

    @cached_property
    def ends(self) -> RowNumbers:
        return np.append(self.starts[1:], len(self.ids))

    def first_at(self, rows: RowNumbers, offset: int) -> RowNumbers:
        """For each of `rows`, the first row of its group whose time is at least its own plus `offset`."""
        assert self.times is not None
        distinct, places = self._places
        wanted = self.ids[rows] * (len(distinct) + 1) + np.searchsorted(distinct, self.times[rows] + offset)
        return np.searchsorted(places, wanted)

    @cached_property
    def _places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The distinct times, and for each row one rising number that stands for its group and its time."""
        assert self.times is not None
        distinct, ranks = np.unique(self.times, return_inverse=True)
        return distinct, self.ids * (len(distinct) + 1) + ranks

    def sample(self, *, shortened: bool = False) -> RowNumbers:
        """The rows of some of the groups, and never of all if there are several.

        If `shortened`, each group loses its later rows, unless too few would be left to show their order.
        """
        lengths = self.ends - self.starts
        if shortened:
            lengths = np.minimum(np.where(lengths > 2, np.maximum(2, lengths * 2 // 3), lengths), _SAMPLE_ROWS)
        order = np.random.default_rng(0).permutation(len(lengths))
        # Groups of one row show the least, and very large ones cost the most.
        order = order[np.argsort((lengths[order] < 2) + 2 * (lengths[order] > _SAMPLE_ROWS), kind="stable")]
        count = np.searchsorted(np.cumsum(lengths[order]), _SAMPLE_ROWS) + 1
        chosen = np.sort(order[: min(int(count), (len(order) + 1) // 2)])
        return ranges(self.starts[chosen], self.starts[chosen] + lengths[chosen])


def check_names(grouping: Grouping, known: Sequence[str]) -> None:
    for name in (name for name in grouping.columns if name not in known):
        argument = "group_by" if name in grouping.group_by else "order_by"
        raise ConfigurationError(f"{argument} names {name!r}, which is not a raw column.{did_you_mean(name, known)}")


def _plain(values: pa.ChunkedArray) -> pa.Array:
    array = values.combine_chunks()
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    return getattr(array, "storage", array)


def _ranks(name: str, values: pa.Array) -> NDArray[np.int64]:
    """Numbers that sort as the values do, with nulls last."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.int64)
    if pa.types.is_nested(values.type):
        raise DataError(f"Rows cannot be grouped or ordered by {name!r}, which is {values.type}.")
    encoded = pc.if_else(values.is_null(nan_is_null=True), None, values).dictionary_encode()
    ranks = pc.rank(encoded.dictionary, tiebreaker="dense").cast(pa.int64())
    return to_numpy(ranks.take(encoded.indices).fill_null(len(ranks) + 1))


def times_of(rows: pa.Table, grouping: Grouping) -> NDArray[np.int64] | None:
    """The first column of `order_by` in microseconds. None if that holds numbers, which have an order of their own."""
    name, values = grouping.order_by[0], _plain(rows[grouping.order_by[0]])
    if missing := pc.sum(values.is_null(nan_is_null=True)).as_py():
        raise DataError(f"The column {name!r} of order_by is null in {missing:,} rows, so they have no place in time.")
    # Text such as "1/10/2013" would sort before "1/2/2013", so text must be a time that can be read.
    if grouping.lookback is None and values.type not in (pa.string(), pa.large_string()):
        return None
    instants = instants_in(values, name, "order_by")
    if instants.null_count:
        raise DataError(f"The column {name!r} of order_by is empty in {instants.null_count:,} rows.")
    return to_numpy(instants)


def arrange(rows: pa.Table, grouping: Grouping, ties: Sequence[RowNumbers] = ()) -> tuple[RowNumbers, Groups]:
    """Return the rows' order, and the groups in it. Equal rows are ordered by the `ties`, or else stay as they are."""
    times = times_of(rows, grouping) if grouping.order_by else None
    keys = {name: _plain(rows[name]) for name in grouping.columns}
    group_keys = [_ranks(name, keys[name]) for name in grouping.group_by]
    order_keys = [_ranks(name, keys[name]) for name in grouping.order_by]
    if times is not None and not pa.types.is_temporal(keys[grouping.order_by[0]].type):
        order_keys[0] = times
    order = np.lexsort([*group_keys, *order_keys, *ties][::-1])
    is_first = np.zeros(len(rows), bool)
    for key in group_keys:
        is_first[1:] |= np.diff(key[order]) != 0
    return order, Groups(np.cumsum(is_first), None if times is None or grouping.lookback is None else times[order])
