"""Finding which raw row each prepared row came from.

`keep_columns` puts raw values, such as ids, beside the prepared rows. A transform may filter, sort or repeat rows, and
does not say what it did. So it is called again on labelled and shuffled rows, and a guess at the rows' origins is
accepted only if those calls agree with it.
"""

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

RowNumbers = NDArray[np.int64]
Traced = tuple[RowNumbers, pa.Table]
"""For each prepared row the number of its raw row, and the prepared rows themselves."""

_ROW_NUMBER_COLUMN = "rayxla.row"
# Row labels start this high so that they cannot be confused with the 0, 1, 2... that `reset_index` or a merge gives.
_FIRST_LABEL = 1 << 40
# Up to this many rows, one random shuffle may happen to hide that a transform reorders them.
_FEW_ROWS = 16


def _shuffles(count: int) -> list[RowNumbers]:
    """Return orders of `count` rows, chosen so that a transform which sorts or reverses its rows is found out."""
    if count > _FEW_ROWS:
        return [np.random.default_rng(count).permutation(count)]
    if count == 2:
        return [np.random.default_rng(0).permutation(2 * _FEW_ROWS) % 2]
    # With very few rows, a transform that shuffles at random often leaves them in place by chance. So each order is
    # tried three times.
    rows = np.arange(count)
    return [np.roll(rows, 1), np.array([1, 0, *rows[2:]]), rows[::-1].copy()] * (3 if count < 6 else 1)


def _features(table: pa.Table) -> Iterator[NDArray[Any]]:
    """Yield each column as a two-dimensional array, rows by features. Values that are not numbers become text."""
    for values in table.columns:
        array = to_numpy(values.combine_chunks())
        array = array if array.dtype.kind in "biuf" else np.array([repr(value) for value in values.to_pylist()])
        yield array.reshape(len(table), -1)


def _contradicts(first: Traced, shuffled: Traced, *, may_aggregate: bool) -> bool:
    """Whether a call on shuffled rows disproves the origins that were guessed for the first call.

    It does if some feature has the same set of values in both calls, which shows that the transform is repeatable, and
    yet no feature has the same value for the same raw row. Constant features prove nothing and are ignored.

    With `may_aggregate`, the row numbers went through the transform as a column, so an aggregation such as `first` may
    have picked one per group. That shows as the same values under a different set of row numbers.
    """
    (origins, table), (others, other) = first, shuffled
    if table.schema != other.schema or not len(other):
        return False
    _, ours, theirs = np.intersect1d(origins, others, return_indices=True)
    follows_its_row: list[bool] = []
    has_same_values: list[bool] = []
    for one, two in zip(_features(table), _features(other), strict=True):
        varies = ~close(one, np.broadcast_to(one[0], one.shape))
        repeated = np.tile(one, (len(two) // len(one), 1))
        follows_its_row.extend(close(one[ours], two[theirs])[varies])
        same = close(np.sort(repeated, axis=0), np.sort(two, axis=0)) if len(repeated) == len(two) else ~varies
        has_same_values.extend(same[varies])
    if may_aggregate and all(has_same_values) and set(origins.tolist()) != set(others.tolist()):
        return True
    return any(has_same_values) and not any(follows_its_row)


def _first_positions(raw: pa.ChunkedArray, returned: pa.ChunkedArray) -> RowNumbers | None:
    """For each returned value, return its first position in the raw column. Return None if one is not in it."""
    with suppress(pa.ArrowException):
        # If the transform made floats of ids that a float rounds, this cast fails, and they are not matched.
        positions = pc.index_in(returned, from_batch({"": raw})[0].cast(returned.type).combine_chunks())
        return None if positions.null_count else np.asarray(positions, np.int64)
    return None


@dataclass(frozen=True)
class TransformCall:
    """One call of the user's transform: `transform(to_batch(given))` returned `result`.

    `prepared` is that result as an Arrow table. Each `_by_...` method is one way to find the origins of its rows, and
    returns None if that way does not apply.
    """

    given: pa.Table
    to_batch: Callable[[pa.Table], Any]
    transform: Callable[[Any], Any]
    result: Any
    prepared: pa.Table

    def _transformed(self, rows: pa.Table) -> pa.Table:
        return from_batch(self.transform(self.to_batch(rows)))

    def _survives_shuffling(
        self, origins: RowNumbers, trace: Callable[[pa.Table], Traced], *, may_aggregate: bool = False
    ) -> bool:
        """Whether each row's values stay with its label when the raw rows are shuffled.

        Labels alone prove nothing, because a transform can sort its values and then put the old index back on them.
        """
        for order in _shuffles(len(self.given)):
            positions, table = trace(self.given.take(order))
            if _contradicts((origins, self.prepared), (order[positions], table), may_aggregate=may_aggregate):
                return False
        return True

    def _with_index_labels(self, rows: pa.Table) -> Traced:
        frame = self.to_batch(rows)
        frame.index = pd.Index(np.arange(len(frame)) + _FIRST_LABEL)
        result = self.transform(frame)
        return result.index.to_numpy(np.int64) - _FIRST_LABEL, from_batch(result)

    def _by_index(self) -> RowNumbers | None:
        """Use the index of the returned DataFrame, if the transform passes on whatever index it is given."""
        if not isinstance(self.result, pd.DataFrame):
            return None
        origins: RowNumbers = self.result.index.to_numpy(np.int64)
        index_is_passed_on = np.array_equal(self._with_index_labels(self.given)[0], origins)
        return origins if index_is_passed_on and self._survives_shuffling(origins, self._with_index_labels) else None

    def _by_position(self) -> RowNumbers | None:
        """Use the rows' positions, if each row gives the same values wherever it is in the batch, or on its own."""
        count = len(self.given)

        def gives_same_rows(orders: Sequence[RowNumbers]) -> bool:
            return all(
                same_tables(self._transformed(self.given.take(rows)), self.prepared.take(rows)) for rows in orders
            )

        alone = list(np.arange(count).reshape(-1, 1)) if count <= _FEW_ROWS else []
        if len(self.prepared) == count and (gives_same_rows(_shuffles(count)) or (alone and gives_same_rows(alone))):
            return np.arange(count)
        return None

    def _with_row_numbers(self, rows: pa.Table) -> Traced:
        marked = self._transformed(
            rows.append_column(_ROW_NUMBER_COLUMN, pa.array(np.arange(len(rows)) + _FIRST_LABEL))
        )
        return marked[_ROW_NUMBER_COLUMN].to_numpy() - _FIRST_LABEL, marked.drop_columns(_ROW_NUMBER_COLUMN)

    def _by_row_number_column(self) -> RowNumbers | None:
        """Add a column of row numbers, and use it if the transform passes it on and changes nothing else."""
        origins, table = self._with_row_numbers(self.given)
        if not same_tables(table, self.prepared):
            return None
        return origins if self._survives_shuffling(origins, self._with_row_numbers, may_aggregate=True) else None

    def as_returned(self, name: str) -> RowNumbers | None:
        """For each prepared row, find a raw row with the same value in the column `name`.

        Return None if the transform did not return that column, or seems to have changed its values.
        """
        if name not in self.given.column_names or name not in self.prepared.column_names:
            return None
        raw = self.given[name]
        positions = _first_positions(raw, self.prepared[name])
        firsts = _first_positions(raw, from_batch({name: raw})[name])
        if positions is None or firsts is None:
            return None
        returned_counts, raw_counts = (np.bincount(rows, minlength=len(raw)) for rows in (positions, firsts))
        if not ((returned_counts > raw_counts).any() and (returned_counts[raw_counts > 0] == 0).any()):
            return positions
        # Some values have become more frequent and others have disappeared. Either the transform changed values, as
        # clipping does, or it repeated and dropped whole rows, as a join does. To tell which, move the column's values
        # down by one row. Clipping then returns the same set of values as before, while a join returns another.
        shifted = self.given.set_column(
            self.given.column_names.index(name), name, raw.take(np.roll(np.arange(len(raw)), 1))
        )
        with suppress(Exception):
            if set(self._transformed(shifted)[name].to_pylist()) != set(self.prepared[name].to_pylist()):
                return positions
        return None

    def _by_column(self, name: str) -> RowNumbers | None:
        """Use the column `name`, if its raw values are unique and the transform returns them unchanged."""

        def trace(rows: pa.Table) -> Traced:
            table = self._transformed(rows)
            positions = _first_positions(rows[name], table[name])
            if positions is None:
                raise ValueError("The transform changed the column's values.")
            return positions, table.drop_columns(name)

        if len(self.given[name].unique()) < len(self.given):
            return None
        origins = self.as_returned(name)
        rest = TransformCall(self.given, self.to_batch, self.transform, None, self.prepared.drop_columns(name))
        return origins if origins is not None and rest._survives_shuffling(origins, trace) else None

    def origins(self, ids: Sequence[str]) -> RowNumbers | None:
        """For each prepared row, return the number of its raw row. Return None if that cannot be established.

        `ids` names columns that the transform may have returned unchanged.
        """
        if len(self.given) == 1:
            return np.zeros(len(self.prepared), np.int64)
        traces: list[Callable[[], RowNumbers | None]] = [self._by_index, self._by_position, self._by_row_number_column]
        traces += [partial(self._by_column, name) for name in ids]
        for trace in traces:
            # The user's code may fail on an extra column or an unusual index. The next way is then tried.
            with suppress(Exception):
                found = trace()
                if found is not None and found.dtype == np.int64 and 0 <= found.min() <= found.max() < len(self.given):
                    return found
        return None
