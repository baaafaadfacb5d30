"""Preparing rows with `group_by` or `order_by`: whole groups go in, and each prepared row is traced to its raw row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare import comparing, feature_columns, lagged_columns
from airflow_provider_rayxla.data.prepare.groups import Groups, RowNumbers, arrange
from airflow_provider_rayxla.data.prepare.keep_columns import kept_columns
from airflow_provider_rayxla.data.prepare.origins import Trace, TransformCall
from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.data.prepare.reach import Reach
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.sources.splits import row_hashes
from airflow_provider_rayxla.protocol.dataset import Grouping
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.protocol.periods import as_text

# Takes the place of a split's number for a row that is only there as the past of others.
HISTORY = -1


@dataclass(frozen=True)
class Prepared:
    """The prepared rows of a batch of groups. `origins` has each one's raw row, in the order in which those came."""

    rows: pa.Table
    origins: RowNumbers
    # The raw rows as the transform got them, and its checks if it could be traced.
    given: pa.Table
    reach: Reach | None


class GroupPreparer(Preparer):
    """Give each file's rows to `select`, and then those of whole groups together to `prepare`."""

    @property
    def grouping(self) -> Grouping:
        assert self.recipe.preparation.grouping is not None
        return self.recipe.preparation.grouping

    def _check_late_feature_columns(self, rows: pa.Table) -> bool:
        rows = self._together([self._filled(rows, [column.name for column in self.raw])])
        order, groups = arrange(rows, self.grouping)
        call = self._call(rows.take(order))
        return self._check_features(call.given, groups, call.trace(groups=groups), late=True)

    def _check_training_rows(self) -> None:
        super()._check_training_rows()
        if self._unchecked:
            raise ConfigurationError(
                "These feature_columns cannot be checked, since the model's training files are gone. Leave them out."
            )

    def _filled(self, rows: pa.Table, names: Sequence[str]) -> pa.Table:
        found = dict(zip(rows.column_names, rows.columns, strict=True))
        return columns.without_dictionaries(pa.table({name: found.get(name, pa.nulls(len(rows))) for name in names}))

    def _together(self, tables: list[pa.Table]) -> pa.Table:
        rows = columns.concatenate([("the rows of a group", table) for table in tables], optional_columns=True)
        return raw_types.conform(rows, self.raw, self.recipe.reading.read_options)

    def select(self, rows: pa.Table, keep: Sequence[str], *, is_history: bool) -> pa.Table:
        """The columns that are needed of one file's or request's rows. Those that it may lack are null."""
        if self.recipe.predicting:
            needed = [name for name in self._names if is_history or name not in self.lagged]
            present = set(rows.column_names)
            absent = [name for name in needed if name not in present]
            if absent and is_history:
                raise DataError(f"The history lacks {name_some(map(repr, absent), 20)}, which the transform reads.")
            if absent:
                raise feature_columns.lacking(absent, needed, declared=bool(self.recipe.feature_columns))
        elif self.contract and not is_history:
            self._as_in_training(rows)
        kept = [] if is_history else [name for name in keep if name in rows.column_names]
        return self._filled(rows, list(dict.fromkeys([*self._names, *kept])))

    def prepare(
        self, tables: list[pa.Table], splits: RowNumbers, keep: Sequence[str], ties: Sequence[RowNumbers] = ()
    ) -> Prepared:
        """`splits` has a number for each row's split, or `HISTORY`. See `arrange` for `ties`."""
        rows = self._together(tables)
        order, groups = arrange(rows, self.grouping, ties)
        if self.recipe.predicting:
            self._refuse_old_history(groups, splits[order] == HISTORY)
        needed = np.isin(groups.ids, groups.ids[splits[order] != HISTORY])
        times = None if groups.times is None else groups.times[needed]
        order, groups = order[needed], Groups(np.unique(groups.ids[needed], return_inverse=True)[1], times)
        rows, splits = rows.take(order), splits[order]
        given, wanted = rows.select(self._names), splits != HISTORY
        if self.recipe.predicting and not wanted.all():
            self._refuse_repeats(given, wanted)
        call = self._call(self._with_first_nulls_as_nan(given) if self.contract else given)
        if not len(call.prepared):
            return Prepared(call.prepared, np.arange(0), call.given, None)
        trace = call.trace([name for name in call.prepared.column_names if name in self._names][:4], groups)
        origins, prepared = (trace.origins, call.prepared) if trace else self._by_group(call, groups, splits, keep)
        reach = Reach(trace, groups, self.grouping, wanted) if trace else None
        if reach and not self.recipe.predicting:
            # A trained model's transform has had its check of the groups. Its lookback may be too short for these rows.
            reach.check(allow_batch_dependence=self.recipe.allow_batch_dependence or bool(self.contract))
        if self.recipe.feature_columns and not self.contract and not self.recipe.predicting:
            self._check_features(call.given, groups, trace, late=False)
        chosen = np.flatnonzero(wanted[origins])
        chosen = chosen[np.argsort(order[origins[chosen]], kind="stable")]
        origins, prepared = origins[chosen], columns.from_batch(prepared.take(chosen))
        kept = kept_columns(keep, rows, prepared, None, origins, for_slices=not self.recipe.predicting)
        return Prepared(self._finished(prepared, kept), order[origins], call.given, reach)

    def _refuse_repeats(self, given: pa.Table, wanted: np.ndarray) -> None:
        """A row that is in its own history would be taken for its own predecessor, with its label."""
        hashes = row_hashes(given, [name for name in given.column_names if name not in self.lagged])
        if repeats := np.isin(hashes[wanted], hashes[~wanted]).sum():
            raise DataError(
                f"The history has {repeats:,} of the rows to predict on, which would then count twice. Leave them out "
                "of it. If they are other rows, add a column that tells them apart to feature_columns."
            )

    def _refuse_old_history(self, groups: Groups, is_history: np.ndarray) -> None:
        """One or two groups may have had a pause. If several have no recent row, their source has stopped."""
        times, lookback = groups.times, self.grouping.lookback
        is_few = self.grouping.group_by and len(np.unique(groups.ids[is_history])) < 3
        if times is None or lookback is None or is_few or not is_history.any():
            return
        if (last := int(times[is_history].max())) < (first := int(times[~is_history].min())) - lookback:
            raise DataError(
                f"The history ends at {as_text(last)}, more than lookback before the first row to predict on is at "
                f"{as_text(first)}. Bring it up to date. If these rows have no recent past, pass history=[]."
            )

    def _by_group(
        self, call: TransformCall, groups: Groups, splits: RowNumbers, keep: Sequence[str]
    ) -> tuple[RowNumbers, pa.Table]:
        """For a transform that aggregates: call it for each group, and take the group's last row for the origin."""
        divided = (np.diff(splits)[np.diff(groups.ids) == 0] != 0).any()
        of_rows = [name for name in keep if name in self._names and name not in self.grouping.group_by]
        if divided or of_rows or self.grouping.lookback is not None:
            raise ConfigurationError(
                "The transform's rows cannot be traced to the raw ones, which group_by and order_by need. Let it "
                "return a DataFrame or a Series that keeps its index, or every row in its place. If it aggregates each "
                "group, let split_hash_by be the group_by, and give no lookback, no history and no other keep_columns."
            )
        pairs = zip(groups.starts, groups.ends, strict=True)
        tables = [call.transformed(call.given[start:end]) for start, end in pairs]
        apart = comparing.concatenated(tables)
        checks = not self.contract and not self.recipe.allow_batch_dependence
        if apart is None or (checks and comparing.differing_in_any_order(call.prepared, apart)):
            raise ConfigurationError(
                "The transform gives a group other rows alone than beside other groups. Compute within "
                f"batch.groupby({self.grouping.group_by!r}), and statistics in fit, or pass "
                "allow_batch_dependence=True."
            )
        return np.repeat(groups.ends - 1, [len(table) for table in tables]), apart

    def _check_features(self, given: pa.Table, groups: Groups, trace: Trace | None, *, late: bool) -> bool:
        """Check `feature_columns` on some groups. Returns whether they could show anything."""
        left_out = [name for name in given.column_names if name not in self._features]
        chosen = groups.sample(shortened=True)
        rows, last = given.take(chosen), Groups(groups.ids[chosen]).ends - 1
        if trace and left_out and self.grouping.order_by:
            found = lagged_columns.find(trace.tracer, rows, last, left_out, self.lagged, self._with_first_nulls_as_nan)
            if found:
                self.lagged.update(found[0])
                self._accept(found[1], late=late)
                return True
        try:
            return self._accept(feature_columns.effect_of(self._trial, rows, self._features, samples=False), late=late)
        except ConfigurationError as error:
            raise ConfigurationError(
                f"{error.message} To use a label from a group's earlier rows, it must accept and keep rows in which "
                "that is null, as it is in those to predict on. Otherwise, drop such rows after computing the "
                "features.",
                traceback=error.traceback,
            ) from None
