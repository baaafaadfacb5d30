"""Raw rows to prepared ones. Preprocessing, evaluation, batch prediction and `predictor()` all go through here."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.prepare import batches, feature_columns
from airflow_provider_rayxla.data.prepare.batch_dependence import BatchCheck
from airflow_provider_rayxla.data.prepare.keep_columns import kept_columns
from airflow_provider_rayxla.data.prepare.origins import TransformCall
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import CARRIED, Recipe
from airflow_provider_rayxla.protocol.errors import DataError, name_some


class Preparer:
    """Applies a recipe's transform to batches of raw rows.

    `raw` lists the dataset's raw columns, or those of the recipe's contract. The rows must already have that order and
    those types. `training_rows` yields raw rows that the model was trained on, as far as their files still exist.

    The attribute `withheld` collects the prepared columns that cannot be made from `feature_columns` alone, and
    `lagged` the raw ones that `Contract.lagged` describes.
    """

    def __init__(
        self,
        recipe: Recipe,
        raw: list[RawColumn],
        transform: Callable[[Any], Any] | None,
        training_rows: Callable[[], Iterable[pa.Table]] = tuple,
    ) -> None:
        self.recipe, self.raw, self.transform, self.contract = recipe, raw, transform, recipe.contract
        self.withheld = set((self.contract and self.contract.withheld) or ())
        self._training_rows = training_rows
        self._schema = pa.schema((column.name, raw_types.arrow_type(column)) for column in raw)
        self._prepared = columns.decode_schema(text) if self.contract and (text := self.contract.prepared) else None
        self.lagged = set(self.contract.lagged if self.contract else ())
        joined = (column.name for column in raw if column.join is not None)
        # The raw columns that a prediction has. Joined columns and keys need not be named in `feature_columns`.
        self._features = [*recipe.feature_columns, *recipe.preparation.key_columns, *joined]
        # A transform that a model was trained with stays as it is, so only others are checked.
        self.batch_check = None
        if transform and not (self.contract or recipe.predicting or recipe.allow_batch_dependence):
            self.batch_check = BatchCheck()
        self._dispensable: set[tuple[str, ...]] = set()
        # True for `feature_columns` that were given at prediction, if no training file is left to check them on.
        self._unchecked = False
        if self.contract and self.contract.withheld is None:
            self._check_training_rows()
        # The columns that the transform gets.
        self._names = [column.name for column in raw]
        if recipe.feature_columns and recipe.predicting:
            needed = {*self._features, *self.lagged}
            self._names = [name for name in self._names if name in needed] + sorted(needed - set(self._names))

    def reads(self, keep: Sequence[str]) -> set[str] | None:
        """The raw columns that a prediction uses. None if any of them may matter."""
        return {*self._names, *keep} if self.recipe.feature_columns and not self._unchecked else None

    def _check_training_rows(self) -> None:
        if self.contract and self.contract.complete:
            feature_columns.check_names(self.recipe.feature_columns, self._schema.names)
        self._unchecked = not [one for one in self._training_rows() if self._check_late_feature_columns(one)]

    def _check_late_feature_columns(self, rows: pa.Table) -> bool:
        """Check `feature_columns` that preprocessing never saw. Returns whether these rows could show anything."""
        return self._accept(feature_columns.effect_of(self._trial, rows, self._features), late=True)

    def _accept(self, effect: feature_columns.Effect | None, *, late: bool) -> bool:
        if effect:
            # The user cannot edit a trained model's transform, so any filler in place of the label is accepted then.
            if not late or not effect.intact or effect.gone:
                effect.refuse_unless_label()
            self.withheld.update(effect.withheld)
        return effect is not None

    def _call(self, given: pa.Table) -> TransformCall:
        assert self.transform is not None
        result = self.transform(self._batch(given))
        return TransformCall(given, self._batch, self.transform, result, columns.from_batch(result))

    def __call__(self, rows: pa.Table, keep: Sequence[str] = ()) -> pa.Table:
        given = self._as_in_training(rows) if self.contract or self.recipe.predicting else rows
        if self._unchecked:
            # A label that is not known yet is all nulls, which the transform need not accept.
            needed, known = set(self._names), columns.among(self._schema.names, rows)
            known = [name for name in known if name in needed or rows[name].null_count < len(rows)]
            self._check_late_feature_columns(rows.select(known))
        given = self._with_first_nulls_as_nan(given) if self.contract and self.transform else given
        call = self._call(given) if self.transform else None
        prepared = call.prepared if call else columns.from_batch(given)
        # The checks call the transform again. They come after the real call, so that they cannot affect the result of a
        # transform that keeps state between calls.
        if self.batch_check and call:
            self.batch_check(call)
        if self.recipe.feature_columns and not (self.contract or self.recipe.predicting):
            self._accept(feature_columns.effect_of(self._trial, given, self._features), late=False)
        for_slices = bool(self.contract) and not self.recipe.predicting
        kept = kept_columns(keep, rows, prepared, call, for_slices=for_slices) if len(prepared) else {}
        return self._finished(prepared, kept)

    def _as_in_training(self, rows: pa.Table) -> pa.Table:
        """Select the columns for the transform. A prediction gets only its `feature_columns`, if it has any."""
        present, declared = set(rows.column_names), bool(self.recipe.predicting and self.recipe.feature_columns)
        if absent := [name for name in self._names if name not in present]:
            if self.recipe.predicting:
                raise feature_columns.lacking(absent, self._names, declared=declared)
            self._check_dispensable(absent, rows.select([name for name in self._names if name in present]))
        if not (declared or (self.contract and self.contract.complete)):
            return rows
        return rows.select([name for name in self._names if name in present])

    def _check_dispensable(self, absent: list[str], rows: pa.Table) -> None:
        """Allow evaluation on rows without the `absent` columns only if the model can do without them."""
        if tuple(absent) in self._dispensable:
            return
        said = f"The rows lack {name_some(map(repr, absent), 20)}, which the model was trained with"
        tables = list(self._training_rows())
        # If a training file lacked them too, the model has been trained on such rows.
        if not any(set(absent).isdisjoint(table.column_names) for table in tables):
            effects = [feature_columns.effect_of(self._trial, table, rows.column_names) for table in tables]
            if used := [name for effect in effects if effect for name in effect.withheld]:
                raise DataError(f"{said}, and its input {used[0]!r} depends on that. Add what is missing to the rows.")
            if not any(effects) and not self._has_features_and_label(rows):
                raise DataError(
                    f"{said}, and its training files are gone, so it is not known whether it needs that. If it does "
                    "not, give this dataset's RayPreprocessOperator the feature_columns that it does need."
                )
        self._dispensable.add(tuple(absent))

    def _has_features_and_label(self, rows: pa.Table) -> bool:
        """Whether the rows have all `feature_columns`, and their other columns give a label that is no filler."""
        features = self.recipe.feature_columns
        if not features or not set(features) <= set(rows.column_names):
            return False
        effect = feature_columns.effect_of(self._trial, rows, features)
        return bool(effect and effect.withheld and self.withheld <= set(effect.withheld))

    def of_frame(self, frame: pd.DataFrame, conformed: Callable[[Any], pa.Table]) -> pa.Table | None:
        """Prepare a DataFrame quickly, converting through Arrow only the columns whose dtype differs from training's.

        Return None if this shortcut might give another result than calling the preparer.
        """
        dtypes, names = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)), tuple(self._names)
        plain = frame.index.names == [None] and len(dtypes) == frame.shape[1]
        usable = self._dtypes and self.contract and self.contract.complete and not self._unchecked
        if not (self.transform and usable and plain and all(name in dtypes for name in names)):
            return None
        # If a frame's floats are stored row by row in memory, NumPy sums them in another order than it does columns
        # that come from Arrow, and the results differ in their last digits.
        floats = [name for name in names if dtypes[name].kind == "f"]
        if len(floats) > 1 and not frame[floats[len(floats) // 2]].to_numpy().flags.c_contiguous:
            return None
        frame = (frame if tuple(dtypes) == names else frame[list(names)]).reset_index(drop=True)
        if to_convert := {
            name: frame[name] for name in names if name not in self._dtypes or dtypes[name] != self._dtypes[name]
        }:
            if batches.first_nulls(table := conformed(to_convert), self.raw):
                return None
            for name, values in self._batch(table).items():
                frame[name] = values
        return self._finished(columns.from_batch(self.transform(frame)), {})

    @cached_property
    def _dtypes(self) -> dict[str, Any]:
        """The dtypes that the transform gets, without object and category, which do not tell what the values are."""
        empty = self._batch(self._schema.empty_table())
        dtypes = dict(empty.dtypes) if isinstance(empty, pd.DataFrame) else {}
        return {name: dtype for name, dtype in dtypes.items() if dtype.name not in ("object", "category")}

    def _batch(self, rows: pa.Table) -> Any:
        return batches.to_batch(rows, self.recipe.preparation.batch_format, self.raw)

    def transformed(self, rows: pa.Table) -> pa.Table:
        """What the transform returns for these rows, with no check and no conversion."""
        return columns.from_batch(self.transform(self._batch(rows)) if self.transform else rows)

    def _trial(self, rows: pa.Table) -> pa.Table:
        return self._as_trained(self.transformed(rows))

    def _with_first_nulls_as_nan(self, given: pa.Table) -> pa.Table:
        """Convert integer columns to floats if they have a null here and had none in training.

        Most code expects NaN for a missing number. But the transform may treat 7.0 differently from 7, for example as a
        key of a vocabulary, so both are tried first, and the columns stay integers if the results differ.
        """
        names = batches.first_nulls(given, self.raw)

        def changed(table: pa.Table, change: Callable[[Any], Any]) -> pa.Table:
            pairs = zip(table.column_names, table.columns, strict=True)
            return pa.table({name: change(values) if name in names else values for name, values in pairs})

        def floats(table: pa.Table) -> pa.Table:
            return changed(table, lambda values: values.cast(pa.float64()))

        with suppress(Exception):
            whole = changed(given, lambda values: values.fill_null(pc.max(values).as_py() or 0)) if names else None
            if whole is not None and columns.same_tables(self._trial(whole), self._trial(floats(whole))):
                return floats(given)
        return given

    def _as_trained(self, prepared: pa.Table) -> pa.Table:
        if self._prepared is None or not len(prepared):
            return prepared
        found = dict(zip(prepared.column_names, prepared.columns, strict=True))
        typed = {field.name: _cast(found[field.name], field) for field in self._prepared if field.name in found}
        return pa.table(typed) if typed else prepared

    def _finished(self, prepared: pa.Table, kept: dict[str, Any]) -> pa.Table:
        if self.recipe.predicting and self.withheld:
            prepared = prepared.drop_columns([name for name in prepared.column_names if name in self.withheld])
        table = self._as_trained(prepared)
        for name, values in kept.items():
            table = table.append_column(CARRIED + name, values)
        return table


def _cast(values: pa.ChunkedArray, trained: pa.Field) -> Any:
    if values.type == trained.type or pa.types.is_null(trained.type):
        return values
    try:
        return pa.nulls(len(values), trained.type) if values.null_count == len(values) else values.cast(trained.type)
    except pa.ArrowException as error:
        raise DataError(
            f"The model's input {trained.name!r} is {values.type} for these rows, but was {trained.type} in training. "
            f"Check the rows, or let the transform fix its type and size. {error}"
        ) from None
