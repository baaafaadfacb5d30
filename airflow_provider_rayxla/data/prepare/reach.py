"""Checking that a row's features reach no further than its group, and than `lookback`.

Each check transforms a selection of a batch's real rows again, and compares with what the whole batch gave.
"""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.prepare import comparing
from airflow_provider_rayxla.data.prepare.comparing import SHAPE, Feature
from airflow_provider_rayxla.data.prepare.groups import Groups, RowNumbers, ranges
from airflow_provider_rayxla.data.prepare.origins import Trace, Untraceable
from airflow_provider_rayxla.data.schema.arrays import is_number, to_numpy
from airflow_provider_rayxla.protocol.dataset import Grouping
from airflow_provider_rayxla.protocol.errors import ConfigurationError

_DAY = 86_400_000_000
# A test takes at most this many groups, and this many rows or a sixteenth of the batch.
_MOST_GROUPS, _MOST_ROWS = 400, 8192
_REPEATS = 3
# With few groups, the rows to test come from several calls.
_FEWEST_TESTED, _MOST_CALLS = 16, 8
_MOST_ADDED = 32


class Reach:
    """The checks for one batch. `wanted` marks the rows that the batch is for. The others are only their history."""

    def __init__(self, trace: Trace, groups: Groups, grouping: Grouping, wanted: NDArray[np.bool_]) -> None:
        self.trace, self.groups, self.grouping, self.wanted = trace, groups, grouping, wanted
        self._chance = np.random.default_rng(0)
        # The features that are random, or that the user allows to depend on the batch.
        self._exempt: set[Feature] = set()

    def check(self, *, allow_batch_dependence: bool) -> None:
        rows = self.groups.sample()
        if len(rows) < len(self.wanted) and (found := self._changed(rows, rows)):
            if not allow_batch_dependence:
                raise ConfigurationError(
                    f"The transform depends on the other groups in its batch: {comparing.named(found)} changes with "
                    f"them. A batch has many groups, so compute within batch.groupby({self.grouping.group_by!r}), and "
                    "compute statistics in fit. If that dependence does no harm, pass allow_batch_dependence=True."
                )
            self._exempt |= found
        if self.grouping.lookback is not None:
            self._check_future()
            self._check_past(self.grouping.lookback)

    def _differences(self, trace: Trace, rows: RowNumbers, compared: RowNumbers) -> set[Feature]:
        try:
            origins, places, table = trace.again(rows)
        except Untraceable:
            return {SHAPE}
        chosen = np.flatnonzero(np.isin(origins, compared))
        lost = len(chosen) != np.isin(trace.origins, compared).sum() or (places[chosen] < 0).any()
        chosen = chosen[places[chosen] >= 0]
        found = comparing.differing(trace.prepared.take(places[chosen]), table.take(chosen))
        return found | {SHAPE} if lost else found

    def _changed(self, rows: RowNumbers, compared: RowNumbers) -> set[Feature]:
        """The features of the rows `compared` that change when the transform gets only `rows`, and are not random."""
        given = self.trace.given.take(rows)
        try:
            found = self._differences(self.trace, rows, compared) - self._exempt
            for _ in range(_REPEATS):
                if found:
                    every = np.arange(len(rows))
                    self._exempt |= self._differences(
                        Trace(given, *self.trace.tracer(given), self.trace.tracer), every, every
                    )
                    found = (found & self._differences(self.trace, rows, compared)) - self._exempt
        except Untraceable:
            return {SHAPE}
        except Exception:
            # The transform does not take so few rows, which shows nothing about its result.
            return set()
        return found

    def _within_limit(self, starts: RowNumbers, ends: RowNumbers) -> RowNumbers:
        """Choose the first of these ranges, as many as are cheap to transform, and return them in the rows' order."""
        most = max(_MOST_ROWS, len(self.wanted) // 16)
        chosen = np.arange(np.searchsorted(np.cumsum(ends - starts), most) + 1)[: min(len(starts), _MOST_GROUPS)]
        return chosen[np.argsort(starts[chosen])]

    def _one_per_group(self, rows: RowNumbers) -> RowNumbers:
        return rows[np.sort(np.unique(self.groups.ids[rows], return_index=True)[1])]

    def _check_future(self) -> None:
        rows = self._one_per_group(self._chance.permutation(len(self.wanted)))
        starts, ends = self.groups.starts[self.groups.ids[rows]], self.groups.first_at(rows, 1)
        shorter = ends < self.groups.ends[self.groups.ids[rows]]
        chosen = self._within_limit(starts[shorter], ends[shorter])
        rows = ranges(starts[shorter][chosen], ends[shorter][chosen])
        if len(rows) and (found := self._changed(rows, rows)):
            raise ConfigurationError(
                f"The transform looks at a group's later rows: {comparing.named(found)} changes without them. With "
                "lookback, cached rows would miss what comes after them. Let each row use only its past, or leave "
                "lookback out, so that every change processes all rows again."
            )

    def _check_past(self, lookback: int) -> None:
        """Give some rows only their lookback. A call tests one row of each group, chosen where a fault is likeliest."""
        every = np.flatnonzero(self.wanted)
        firsts = np.zeros(len(self.wanted), np.int64)
        firsts[every] = self.groups.first_at(every, -lookback)
        candidates = every[firsts[every] > self.groups.starts[self.groups.ids[every]]]
        if not len(candidates):
            return
        times, counts = self.groups.times, candidates - firsts[candidates]
        assert times is not None
        # A lag by a number of rows fails first where the lookback has the fewest. A window of time that is too long
        # fails first where a row lies just outside the lookback.
        gaps = times[candidates] - times[firsts[candidates] - 1]
        orders = [np.argsort(counts, kind="stable"), np.argsort(gaps, kind="stable")]
        calls = min(_MOST_CALLS, -(-_FEWEST_TESTED // len(self.groups.starts)))
        orders += [self._chance.permutation(len(candidates)) for _ in range(calls)]
        for order in orders:
            tested = self._one_per_group(candidates[order])
            starts, ends = firsts[tested], self.groups.first_at(tested, 1)
            chosen = self._within_limit(starts, ends)
            if found := self._changed(ranges(starts[chosen], ends[chosen]), tested[chosen]):
                raise ConfigurationError(
                    f"lookback is {timedelta(microseconds=lookback)}, but the transform reaches further back: "
                    f"{comparing.named(found)} changes without a group's older rows. Make lookback longer, or let the "
                    "transform ignore older rows, as with shift().where(time.diff() <= lookback)."
                )

    def open_ended(self) -> RowNumbers:
        """The first row of each group whose wanted rows would change if there were rows before those of this batch.

        Such a group may be new, or its earlier rows may be in files that were not read. The groups with the fewest
        values are tried first. If none of them would change, as with any window of time, the others would not either.
        """
        starts, ends = self.groups.starts, self.groups.ends
        known = (
            np.add.reduceat(to_numpy(values.is_valid().combine_chunks()), starts, dtype=np.int64)
            for values in self.trace.given.columns
        )
        order = np.argsort(np.min(list(known), axis=0), kind="stable")
        first = order[self._within_limit(starts[order], ends[order])]
        found = self._changed_by_older_rows(first)
        return self._changed_by_older_rows(np.arange(len(starts))) if len(found) and len(first) < len(starts) else found

    def _changed_by_older_rows(self, chosen: RowNumbers) -> RowNumbers:
        """Put copies of other rows before each of the `chosen` groups, at times beyond the lookback."""
        given, groups, times = self.trace.given, self.groups, self.groups.times
        assert times is not None and self.grouping.lookback is not None
        rows = ranges(groups.starts[chosen], groups.ends[chosen])
        each = int(np.clip(max(2 * len(rows), _MOST_ROWS) // len(chosen), 4, _MOST_ADDED))
        firsts = np.repeat(groups.starts[chosen], each)
        before = min(int(times.min()), int(times[self.wanted].min()) - self.grouping.lookback)
        days = (times[firsts] - before) // _DAY + 2 + np.tile(np.arange(each)[::-1], len(chosen))
        added = _with_rare_values(given.take(self._chance.integers(0, len(given), len(firsts))), given)
        for name in self.grouping.columns:
            values = given[name].take(firsts).combine_chunks()
            values = _days_earlier(values, days) if name == self.grouping.order_by[0] else values
            added = added.set_column(added.column_names.index(name), added.field(name), values)
        order = np.argsort(np.concatenate([groups.ids[firsts], groups.ids[rows]]), kind="stable")
        longer = np.concatenate([np.arange(len(added)) + len(given), rows])[order]
        try:
            origins, places, table = replace(self.trace, given=pa.concat_tables([given, added])).again(longer)
        except Exception:
            return groups.starts.take(chosen)
        compared = rows[self.wanted[rows]]
        real = np.flatnonzero(np.isin(origins, compared))
        paired = real[places[real] >= 0]
        changed = comparing.differing_rows(self.trace.prepared.take(places[paired]), table.take(paired), self._exempt)
        now, usual = (np.bincount(some, minlength=len(given))[compared] for some in (origins[real], self.trace.origins))
        lost = compared[(now != usual) & (SHAPE not in self._exempt)]
        return groups.starts.take(np.unique(groups.ids[np.concatenate([origins[paired][changed], lost])]))


def _with_rare_values(added: pa.Table, given: pa.Table) -> pa.Table:
    """Vary the numbers and flags that are the same in nearly all given rows. An old row may have had a rare event."""
    for at, values in enumerate(given.columns):
        if not (is_number(values.type) or pa.types.is_boolean(values.type)) or pa.types.is_float16(values.type):
            continue
        usual = pc.mode(values[:_MOST_ROWS].cast(pa.float64(), safe=False))
        if not len(usual) or usual[0]["count"].as_py() > 0.9 * min(len(values), _MOST_ROWS):
            rare = pa.scalar(int(not len(usual) or usual[0]["mode"].as_py() != 1)).cast(values.type)
            added = added.set_column(at, added.field(at), pc.if_else(np.arange(len(added)) % 2 == 0, rare, added[at]))
    return added


def _days_earlier(values: pa.Array, days: NDArray[np.int64]) -> pa.Array:
    """Move dates, times or ISO text by whole days, which keeps their type and their spelling."""
    if pa.types.is_timestamp(values.type):
        return pc.subtract(values, pa.array(days * 86_400, pa.duration("s")).cast(pa.duration(values.type.unit)))
    pairs = zip(values.to_pylist(), days.tolist(), strict=True)
    moved = [
        f"{date.fromisoformat(value[:10]) - timedelta(count)}{value[10:]}"
        if isinstance(value, str)
        else value - timedelta(count)
        for value, count in pairs
    ]
    return pa.array(moved, values.type)
