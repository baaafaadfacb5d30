"""Finding which raw row each prepared row came from.

`keep_columns` needs that to put an id beside a prepared row, and `group_by` to put the row into its split. A transform
may filter, sort or repeat rows, and does not say what it did. So a guess at the origins is accepted only if a second
call, on another selection of the rows, gives each row the same values again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.prepare import comparing
from airflow_provider_rayxla.data.prepare.groups import Groups, RowNumbers
from airflow_provider_rayxla.data.schema.columns import from_batch

# For each prepared row the number of its raw row, and the prepared rows themselves.
Traced = tuple[RowNumbers, pa.Table]
Tracer = Callable[[pa.Table], Traced]

_ROW_NUMBER_COLUMN = "rayxla.row"
# Row labels start this high so that they cannot be confused with the 0, 1, 2... that `reset_index` or a merge gives.
_FIRST_LABEL = 1 << 40
# A shuffle of fewer rows may happen to hide that a transform reorders them.
_FEWEST_SHUFFLED = 32


class Untraceable(Exception):
    """A way to find the origins does not apply to what the transform returned."""


@dataclass(frozen=True)
class Trace:
    """The `origins` of the rows `prepared`, and the `tracer` that transforms other rows and finds theirs alike."""

    given: pa.Table
    origins: RowNumbers
    prepared: pa.Table
    tracer: Tracer

    def again(self, rows: RowNumbers) -> tuple[RowNumbers, RowNumbers, pa.Table]:
        """Transform these of the given rows alone.

        Returns each new row's origin, its position in `prepared` or else -1, and the new rows.
        """
        positions, table = self.tracer(self.given.take(rows))
        # A raw row may give several rows. Its nth row now is paired with its nth row before.
        nth = pd.Series(positions).groupby(positions).cumcount().to_numpy()
        order, origins = np.argsort(self.origins, kind="stable"), rows[positions]
        first, end = (np.searchsorted(self.origins[order], origins, side) for side in ("left", "right"))
        return origins, np.where(first + nth < end, np.append(order, -1)[np.minimum(first + nth, end)], -1), table


def first_positions(raw: pa.ChunkedArray, returned: pa.ChunkedArray) -> RowNumbers | None:
    """For each returned value, return its first position in the raw column. Return None if one is not in it."""
    with suppress(pa.ArrowException):
        # If the transform made floats of ids that a float rounds, this cast fails, and they are not matched.
        positions = pc.index_in(returned, from_batch({"": raw})[0].cast(returned.type).combine_chunks())
        return None if positions.null_count else np.asarray(positions, np.int64)
    return None


def _index_of(result: Any) -> RowNumbers:
    """The index of a DataFrame, or that of the Series in a dict."""
    for item in result.values() if isinstance(result, Mapping) else [result]:
        if isinstance(item, pd.DataFrame | pd.Series) and item.index.dtype.kind in "iu":
            return np.asarray(item.index, np.int64)
    raise Untraceable


def _within(origins: RowNumbers | None, rows: pa.Table) -> RowNumbers:
    if origins is None or origins.dtype != np.int64 or not ((origins >= 0) & (origins < len(rows))).all():
        raise Untraceable
    return origins


@dataclass(frozen=True)
class TransformCall:
    """One call of the user's transform: `transform(to_batch(given))` returned `result`, which is `prepared` in Arrow.

    `by_index` and the methods after it each transform rows, and find their origins in one way.
    """

    given: pa.Table
    to_batch: Callable[[pa.Table], Any]
    transform: Callable[[Any], Any]
    result: Any
    prepared: pa.Table

    def transformed(self, rows: pa.Table) -> pa.Table:
        return from_batch(self.transform(self.to_batch(rows)))

    def by_index(self, rows: pa.Table) -> Traced:
        frame = self.to_batch(rows)
        frame.index = pd.RangeIndex(_FIRST_LABEL, _FIRST_LABEL + len(frame))
        table = from_batch(result := self.transform(frame))
        return _within(_index_of(result) - _FIRST_LABEL, rows) if len(table) else np.arange(0), table

    def _by_row_number_column(self, rows: pa.Table) -> Traced:
        marked = self.transformed(rows.append_column(_ROW_NUMBER_COLUMN, [np.arange(len(rows)) + _FIRST_LABEL]))
        if not len(marked):
            return np.arange(0), marked
        if _ROW_NUMBER_COLUMN not in marked.column_names:
            raise Untraceable
        origins = _within(marked[_ROW_NUMBER_COLUMN].to_numpy() - _FIRST_LABEL, rows)
        return origins, marked.drop_columns(_ROW_NUMBER_COLUMN)

    def _by_position(self, rows: pa.Table) -> Traced:
        if len(table := self.transformed(rows)) != len(rows):
            raise Untraceable
        return np.arange(len(rows)), table

    def _by_id(self, name: str, rows: pa.Table) -> Traced:
        table = self.transformed(rows)
        return _within(first_positions(rows[name], table[name]), rows) if len(table) else np.arange(0), table

    def _guesses(self, ids: Sequence[str], *, in_groups: bool) -> list[Callable[[], Trace]]:
        def trace(tracer: Tracer, origins: RowNumbers | None) -> Trace:
            return Trace(self.given, _within(origins, self.given), self.prepared, tracer)

        def by_position() -> Trace:
            is_whole = len(self.prepared) == len(self.given)
            return trace(self._by_position, np.arange(len(self.given)) if is_whole else None)

        def by_row_number_column() -> Trace:
            # Most transforms do not pass the column on, which a few rows show more cheaply.
            if len(self.given) > 4096:
                self._by_row_number_column(self.given[:256])
            origins, table = self._by_row_number_column(self.given)
            return trace(self._by_row_number_column, None if comparing.differing(table, self.prepared) else origins)

        def by_id(name: str) -> Trace:
            is_unique = len(self.given[name].unique()) == len(self.given)
            origins = first_positions(self.given[name], self.prepared[name]) if is_unique else None
            # If some ids repeat while others are gone, the transform may have changed them, as clipping does.
            if origins is not None and len(np.unique(origins)) not in (len(origins), len(self.given)):
                raise Untraceable
            return trace(partial(self._by_id, name), origins)

        # Groups cannot be shuffled, so a small request says little about positions. They are then the last resort.
        unlabelled = [by_row_number_column, by_position] if in_groups else [by_position, by_row_number_column]
        return [lambda: trace(self.by_index, _index_of(self.result)), *unlabelled, *(partial(by_id, n) for n in ids)]

    def _is_confirmed_by_any(self, trace: Trace, groups: Groups | None) -> bool:
        """Choose the rows for the second call."""
        if groups is not None:
            # Features of a whole group, such as its mean, stay the same only if the group stays whole.
            selections = [groups.sample(shortened=True), *([groups.sample()] if trace.tracer == self.by_index else [])]
            return any(self._is_confirmed(trace, rows, groups) for rows in selections)
        count = len(self.given)
        repeats = -(-_FEWEST_SHUFFLED // count)
        try:
            return self._is_confirmed(trace, np.random.default_rng(0).permutation(count * repeats) % count, None)
        except Exception as error:
            if repeats == 1 or isinstance(error, Untraceable):
                raise
        # The transform does not take a row twice.
        return self._is_confirmed(trace, np.roll(np.arange(count), 1), None)

    def _is_confirmed(self, trace: Trace, rows: RowNumbers, groups: Groups | None) -> bool:
        """Whether some feature that tells rows apart stays with its row when the transform gets `rows`.

        Labels alone prove nothing, because a transform can sort its values and then put the old index back on them.
        """
        origins, places, table = trace.again(rows)
        paired = np.flatnonzero(places >= 0)
        paired = paired[np.argsort(origins[paired], kind="stable")]
        # An aggregation such as `first` passes on one row number for each group, however often its rows are repeated.
        is_repeated = (
            len(table) * len(self.given) == len(self.prepared) * len(rows) and np.isin(origins, trace.origins).all()
        )
        if trace.tracer == self._by_row_number_column and groups is None and not is_repeated:
            return False
        before = self.prepared.take(places[paired])
        in_one_group = None if groups is None else np.diff(groups.ids[origins[paired]]) == 0
        # An id that the rows were traced by stays with them in any case.
        others = before.drop_columns(list(trace.tracer.args)) if isinstance(trace.tracer, partial) else before
        telling = comparing.varying(others, in_one_group) or comparing.varying(others)
        changed = comparing.differing(before, table.take(paired))
        return comparing.SHAPE not in changed and bool(telling - changed if telling else not changed)

    def trace(self, ids: Sequence[str] = (), groups: Groups | None = None) -> Trace | None:
        """Return None if the origins cannot be established. `ids` names columns that may have been returned unchanged.

        With `groups`, the transform gets rows only in their order.
        """
        if len(self.given) == 1:
            return Trace(self.given, np.zeros(len(self.prepared), np.int64), self.prepared, self._by_position)
        for guess in self._guesses(ids, in_groups=groups is not None):
            # The user's code may fail on an extra column or an unusual index. The next way is then tried.
            with suppress(Exception):
                if self._is_confirmed_by_any(trace := guess(), groups):
                    return trace
        return None
