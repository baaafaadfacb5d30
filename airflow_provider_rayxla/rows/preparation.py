"""Raw rows to prepared ones. Preprocessing, evaluation, batch prediction and `predictor()` all go through here."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_provider_rayxla.protocol.contract import ABSENT, RawColumn
from airflow_provider_rayxla.protocol.dataset import CARRIED, Recipe
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.rows import absent_columns, batches, columns, raw_types
from airflow_provider_rayxla.rows.keep_columns import Run, kept_columns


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
        gap = self._gap(given) if self.contract else None
        result = self.transform(self._batch(given)) if self.transform else given
        prepared = columns.from_batch(result)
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
        frame = (frame if tuple(dtypes) == names else frame[list(names)]).reset_index(drop=True)
        if odd := {
            name: frame[name] for name in names if name not in self._dtypes or dtypes[name] != self._dtypes[name]
        }:
            for name, values in self._batch(conformed(odd)).items():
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

    def _gap(self, given: pa.Table) -> str | None:
        names = tuple(given.column_names)
        if names not in self._gaps:
            absent, spoiled = [name for name in self._names if name not in names], []
            if absent and (transform := self.transform):

                def run(rows: pa.Table) -> pa.Table:
                    return self._as_trained(columns.from_batch(transform(self._batch(rows))))

                spoiled = absent_columns.influenced(run, given, self._schema, absent, absent, handed_through=False)
            if spoiled and not self.recipe.predicting:
                raise absent_columns.lacking(absent, f"its input {spoiled[0]!r} depends on that")
            self._gaps[names] = json.dumps([absent, spoiled]) if absent else None
        return self._gaps[names]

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
