"""Which raw row each prepared row came from. Further runs of the transform, on marked and shuffled rows, show it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema.arrays import to_numpy
from airflow_provider_rayxla.data.schema.columns import close, from_batch, same_tables

Rows = NDArray[np.int64]
Traced = tuple[Rows, pa.Table]
"""Prepared rows, each with the number of its raw row."""

_MARK = "rayxla.row"
# No renumbering reaches these.
_FIRST_LABEL = 1 << 40
# So few rows could survive a shuffle by chance.
_FEW = 16


def _orders(count: int) -> list[Rows]:
    """Orders of the rows that no sorting or reversing passes through unnoticed."""
    if count > _FEW:
        return [np.random.default_rng(count).permutation(count)]
    if count == 2:
        return [np.random.default_rng(0).permutation(2 * _FEW) % 2]
    # Several times for the fewest, which a transform that shuffles at random would often leave as they are.
    rows = np.arange(count)
    return [np.roll(rows, 1), np.array([1, 0, *rows[2:]]), rows[::-1].copy()] * (3 if count < 6 else 1)


def _features(table: pa.Table) -> Iterator[NDArray[Any]]:
    """Each column as an array of rows by features."""
    for values in table.columns:
        array = to_numpy(values.combine_chunks())
        array = array if array.dtype.kind in "biuf" else np.array([repr(value) for value in values.to_pylist()])
        yield array.reshape(len(table), -1)


def _contradicts(first: Traced, shuffled: Traced, *, may_aggregate: bool) -> bool:
    """Whether the same values came out of shuffled rows, but under other rows' numbers."""
    (origins, table), (others, other) = first, shuffled
    if table.schema != other.schema or not len(other):
        return False
    _, ours, theirs = np.intersect1d(origins, others, return_indices=True)
    follows: list[bool] = []
    recurs: list[bool] = []
    for one, two in zip(_features(table), _features(other), strict=True):
        varies = ~close(one, np.broadcast_to(one[0], one.shape))
        repeated = np.tile(one, (len(two) // len(one), 1))
        follows.extend(close(one[ours], two[theirs])[varies])
        same = close(np.sort(repeated, axis=0), np.sort(two, axis=0)) if len(repeated) == len(two) else ~varies
        recurs.extend(same[varies])
    if may_aggregate and all(recurs) and set(origins.tolist()) != set(others.tolist()):
        return True
    return any(recurs) and not any(follows)


def _places(raw: pa.ChunkedArray, returned: pa.ChunkedArray) -> Rows | None:
    """Where each returned value first stands in a raw column, if they all do."""
    with suppress(pa.ArrowException):
        # The cast refuses ids that a float would round.
        places = pc.index_in(returned, from_batch({"": raw})[0].cast(returned.type).combine_chunks())
        return None if places.null_count else np.asarray(places, np.int64)
    return None


@dataclass(frozen=True)
class Run:
    """`transform(to_batch(given))` returned `result`, which is `prepared` as a table."""

    given: pa.Table
    to_batch: Callable[[pa.Table], Any]
    transform: Callable[[Any], Any]
    result: Any
    prepared: pa.Table

    def _again(self, rows: pa.Table) -> pa.Table:
        return from_batch(self.transform(self.to_batch(rows)))

    def _confirmed(self, origins: Rows, trace: Callable[[pa.Table], Traced], *, may_aggregate: bool = False) -> bool:
        """Labels can be put back on sorted rows, so the values must follow them through a shuffle."""
        for order in _orders(len(self.given)):
            places, table = trace(self.given.take(order))
            if _contradicts((origins, self.prepared), (order[places], table), may_aggregate=may_aggregate):
                return False
        return True

    def _labelled(self, rows: pa.Table) -> Traced:
        frame = self.to_batch(rows)
        frame.index = pd.Index(np.arange(len(frame)) + _FIRST_LABEL)
        result = self.transform(frame)
        return result.index.to_numpy(np.int64) - _FIRST_LABEL, from_batch(result)

    def _by_index(self) -> Rows | None:
        """The result's index is the rows' own if it follows the labels that they are given."""
        if not isinstance(self.result, pd.DataFrame):
            return None
        origins: Rows = self.result.index.to_numpy(np.int64)
        follows = np.array_equal(self._labelled(self.given)[0], origins)
        return origins if follows and self._confirmed(origins, self._labelled) else None

    def _by_position(self) -> Rows | None:
        """The rows stay in their places if each gives the same values wherever it stands, or when it stands alone."""
        count = len(self.given)

        def stay(orders: Sequence[Rows]) -> bool:
            return all(same_tables(self._again(self.given.take(rows)), self.prepared.take(rows)) for rows in orders)

        alone = list(np.arange(count).reshape(-1, 1)) if count <= _FEW else []
        return (
            np.arange(count)
            if len(self.prepared) == count and (stay(_orders(count)) or (alone and stay(alone)))
            else None
        )

    def _marked(self, rows: pa.Table) -> Traced:
        marked = self._again(rows.append_column(_MARK, pa.array(np.arange(len(rows)) + _FIRST_LABEL)))
        return marked[_MARK].to_numpy() - _FIRST_LABEL, marked.drop_columns(_MARK)

    def _by_mark(self) -> Rows | None:
        """A column of row numbers may come through, and change nothing else."""
        origins, table = self._marked(self.given)
        unchanged = same_tables(table, self.prepared)
        return origins if unchanged and self._confirmed(origins, self._marked, may_aggregate=True) else None

    def as_returned(self, name: str) -> Rows | None:
        """Raw rows with the values that the transform returned as `name`, unless it changed some."""
        if name not in self.given.column_names or name not in self.prepared.column_names:
            return None
        raw = self.given[name]
        places, firsts = _places(raw, self.prepared[name]), _places(raw, from_batch({name: raw})[name])
        if places is None or firsts is None:
            return None
        returned, there = (np.bincount(rows, minlength=len(raw)) for rows in (places, firsts))
        if not ((returned > there).any() and (returned[there > 0] == 0).any()):
            return places
        # Clipping makes one value commoner while others disappear. So may a join, but others if they swap rows.
        swapped = self.given.set_column(
            self.given.column_names.index(name), name, raw.take(np.roll(np.arange(len(raw)), 1))
        )
        with suppress(Exception):
            if set(self._again(swapped)[name].to_pylist()) != set(self.prepared[name].to_pylist()):
                return places
        return None

    def _by_column(self, name: str) -> Rows | None:
        """The transform may return a column in which no two raw rows are equal."""

        def trace(rows: pa.Table) -> Traced:
            table = self._again(rows)
            places = _places(rows[name], table[name])
            if places is None:
                raise ValueError("other values")
            return places, table.drop_columns(name)

        if len(self.given[name].unique()) < len(self.given):
            return None
        origins = self.as_returned(name)
        rest = Run(self.given, self.to_batch, self.transform, None, self.prepared.drop_columns(name))
        return origins if origins is not None and rest._confirmed(origins, trace) else None

    def origins(self, ids: Sequence[str]) -> Rows | None:
        """For each prepared row, its raw row. `ids` are columns that the transform may have returned unchanged."""
        if len(self.given) == 1:
            return np.zeros(len(self.prepared), np.int64)
        traces: list[Callable[[], Rows | None]] = [self._by_index, self._by_position, self._by_mark]
        traces += [partial(self._by_column, name) for name in ids]
        for trace in traces:
            # The user's code may refuse marked rows.
            with suppress(Exception):
                found = trace()
                if found is not None and found.dtype == np.int64 and 0 <= found.min() <= found.max() < len(self.given):
                    return found
        return None
