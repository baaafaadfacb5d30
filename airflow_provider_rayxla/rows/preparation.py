"""Raw rows to prepared ones. Preprocessing, evaluation, batch prediction and `predictor()` all go through here."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.protocol.contract import ABSENT, RawColumn
from airflow_provider_rayxla.protocol.dataset import CARRIED, Recipe
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.rows import absent_columns, batches, columns, raw_types
from airflow_provider_rayxla.rows.keep_columns import kept_columns
from airflow_provider_rayxla.rows.origins import Run


class Preparer:
    """`raw` has the dataset's columns, or those of the recipe's contract. Rows come in its order and types."""

    def __init__(self, recipe: Recipe, raw: list[RawColumn], transform: Callable[[Any], Any] | None) -> None:
        self.recipe, self.raw, self.transform, self.contract = recipe, raw, transform, recipe.contract
        self._schema = pa.schema((column.name, raw_types.arrow_type(column)) for column in raw)
        self._names = [column.name for column in raw]
        self._prepared = columns.decode_schema(text) if self.contract and (text := self.contract.prepared) else None
        # By the columns that rows have: which are absent, and which prepared ones are the worse for it, as JSON.
        self._gaps: dict[tuple[str, ...], str | None] = {}

    def __call__(self, rows: pa.Table, keep: Sequence[str] = ()) -> pa.Table:
        given = rows
        if self.contract and self.contract.complete:
            given = rows.select([name for name in rows.column_names if name in self._names])
        given = self._with_first_nulls_as_nan(given) if self.contract and self.transform else given
        # The ordinary run comes before the trials, which must not show in a transform that keeps a state.
        try:
            result = self.transform(self._batch(given)) if self.transform else given
            prepared = columns.from_batch(result)
        except Exception:
            self._gap(given)
            raise
        gap = self._gap(given)
        run = Run(given, self._batch, self.transform, result, prepared) if self.transform else None
        return self._finished(prepared, kept_columns(keep, rows, prepared, run) if len(prepared) else {}, gap)

    def of_frame(self, frame: pd.DataFrame, conformed: Callable[[Any], pa.Table]) -> pa.Table | None:
        """The same, but only the columns that need it go through Arrow. None for columns that were not met before."""
        dtypes = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
        names = tuple(name for name in self._names if name in dtypes)
        plain = frame.index.names == [None] and len(dtypes) == frame.shape[1]
        usable = self._dtypes and self.contract and self.contract.complete
        if not (self.transform and usable and plain and names in self._gaps):
            return None
        # Floats that lie row by row in memory would be summed in another order than Arrow's, and round differently.
        floats = [name for name in names if dtypes[name].kind == "f"]
        if len(floats) > 1 and not frame[floats[len(floats) // 2]].to_numpy().flags.c_contiguous:
            return None
        frame = (frame if tuple(dtypes) == names else frame[list(names)]).reset_index(drop=True)
        if odd := {
            name: frame[name] for name in names if name not in self._dtypes or dtypes[name] != self._dtypes[name]
        }:
            if batches.first_nulls(table := conformed(odd), self.raw):
                return None
            for name, values in self._batch(table).items():
                frame[name] = values
        return self._finished(columns.from_batch(self.transform(frame)), {}, self._gaps[names])

    @cached_property
    def _dtypes(self) -> dict[str, Any]:
        """Those that say all about a column's values."""
        empty = self._batch(self._schema.empty_table())
        dtypes = dict(empty.dtypes) if isinstance(empty, pd.DataFrame) else {}
        return {name: dtype for name, dtype in dtypes.items() if dtype.name not in ("object", "category")}

    def _batch(self, rows: pa.Table) -> Any:
        return batches.to_batch(rows, self.recipe.preparation.batch_format, self.raw)

    def _trial(self, rows: pa.Table) -> pa.Table:
        assert self.transform is not None
        return self._as_trained(columns.from_batch(self.transform(self._batch(rows))))

    def _with_first_nulls_as_nan(self, given: pa.Table) -> pa.Table:
        """Most code expects floats around a null. They are withheld where 7.0 would not give what 7 gives."""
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

    def _gap(self, given: pa.Table) -> str | None:
        names = tuple(given.column_names)
        if self.contract is None or names in self._gaps:
            return self._gaps.get(names)
        absent = [name for name in self._names if name not in names]
        spoiled: list[str] | None = []
        if absent and self.transform:
            spoiled = absent_columns.influenced(self._trial, given, self._schema, absent, absent, handed_through=False)
        if spoiled and not self.recipe.predicting:
            raise absent_columns.lacking(absent, f"its input {spoiled[0]!r} depends on that")
        gap = json.dumps([absent, spoiled or []]) if absent else None
        if spoiled is not None:
            self._gaps[names] = gap
        return gap

    def _as_trained(self, prepared: pa.Table) -> pa.Table:
        if self._prepared is None or not len(prepared):
            return prepared
        found = dict(zip(prepared.column_names, prepared.columns, strict=True))
        typed = {field.name: _cast(found[field.name], field) for field in self._prepared if field.name in found}
        return pa.table(typed) if typed else prepared

    def _finished(self, prepared: pa.Table, kept: dict[str, Any], gap: str | None) -> pa.Table:
        table = self._as_trained(prepared)
        for name, values in kept.items():
            table = table.append_column(CARRIED + name, values)
        if self.recipe.predicting:
            table = table.append_column(ABSENT, pa.repeat(pa.scalar(gap, pa.string()), len(table)))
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
