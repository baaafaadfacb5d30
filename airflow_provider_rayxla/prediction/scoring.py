"""Prepared rows to batches, and what `predict_step` returns to columns."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.protocol.contract import ABSENT, Contract
from airflow_provider_rayxla.protocol.dataset import CARRIED, Column
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.rows import absent_columns, columns
from airflow_provider_rayxla.rows.arrays import to_numpy, with_nulls_as_nan
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors


def model_inputs(facts: Mapping[str, Column], rows: int, kept: Sequence[str], *, collated: bool) -> list[str]:
    """The columns that the model gets. Without `collate`, kept text and a label that is not known yet are left out."""
    names = [name for name in facts if not name.startswith((CARRIED, ABSENT))]
    if collated:
        return names
    unknown = {name for name in names if facts[name]["nulls"] == rows}
    names = [name for name in names if name not in unknown and (name not in kept or facts[name]["tensor"])]
    check_tensors({name: facts[name] for name in names if name not in kept})
    return names


def _named(outputs: Any, rows: int) -> dict[str, Any]:
    """What `predict_step` returned, as columns with one entry per row."""
    if isinstance(outputs, Mapping):
        named = {str(name): values for name, values in outputs.items()}
    elif isinstance(outputs, tuple | list) and all(getattr(item, "ndim", 0) and len(item) == rows for item in outputs):
        named = {f"prediction_{index}": values for index, values in enumerate(outputs)}
    else:
        named = {"prediction": outputs}
    for name, values in named.items():
        if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) != rows:
            found = tuple(values.shape) if hasattr(values, "shape") else type(values).__name__
            raise ConfigurationError(
                f"predict_step gave {found} as {name!r} for {rows} rows. Return one entry per row."
            )
    # Parquet and NumPy have no bfloat16.
    return {n: v.float() if "bfloat16" in str(getattr(v, "dtype", "")) else v for n, v in named.items()}


class Scorer:
    """`step(columns, first_row)` runs the model on one batch. With `pad`, every batch has `batch_size` rows."""

    def __init__(
        self, step: Callable[[dict[str, Any], int], Any], contract: Contract | None, batch_size: int, *, pad: bool
    ) -> None:
        self.step, self.contract, self.batch_size, self.pad = step, contract or Contract(), batch_size, pad
        self._trained = columns.decode_schema(self.contract.prepared) if self.contract.prepared else pa.schema([])
        self._checked: set[tuple[str | None, ...]] = set()

    def __call__(self, table: pa.Table, inputs: list[str], keep: Sequence[str], start: int = 0) -> pa.Table:
        given, size = table.select(inputs), self.batch_size
        gaps = table[ABSENT].unique().to_pylist() if ABSENT in table.column_names else []
        for gap in (gap for gap in gaps if (gap, *inputs) not in self._checked):
            absent, spoiled = json.loads(gap or "[[], []]")
            nulls = [name for name in self._trained.names if name in table.column_names and name not in inputs]
            self._check(given.slice(0, size), list(dict.fromkeys([*absent, *nulls])), spoiled)
            self._checked.add((gap, *inputs))
        parts = [self._predict(given.slice(at, size), start + at) for at in range(0, len(table), size)]
        output = parts[0]
        if len(parts) > 1:
            schema = columns.common_schema((("a batch", part.schema) for part in parts), optional_columns=False)
            output = pa.concat_tables(columns.conform(part, schema) for part in parts)
        for name in reversed(dict.fromkeys(keep)):
            if name in output.column_names:
                raise ConfigurationError(f"{name!r} is both in keep_columns and returned by predict_step.")
            output = output.add_column(0, name, table[CARRIED + name if CARRIED + name in table.column_names else name])
        return output

    def _check(self, given: pa.Table, absent: list[str], spoiled: list[str]) -> None:
        """Refuse if the predictions depend on an input that is missing, or was made without a raw column."""
        missing = [name for name in self._trained.names if name not in given.column_names]
        if unknown := [*missing, *(name for name in spoiled if name in given.column_names)]:
            schema, names = self._trained if self._trained.names else given.schema, absent or missing
            if changed := absent_columns.influenced(self._predict, given, schema, unknown, names, handed_through=True):
                raise absent_columns.lacking(names, f"its output {changed[0]!r} depends on that")

    def _predict(self, rows: pa.Table, first: int = 0) -> pa.Table:
        # XLA compiles anew for each shape, so a short batch is filled up with copies of its last row.
        filled = rows.take(np.minimum(np.arange(self.batch_size), len(rows) - 1)) if self.pad else rows
        pairs = zip(filled.column_names, filled.columns, strict=True)
        given = {name: np.array(to_numpy(values.combine_chunks())) for name, values in pairs}
        outputs = self.step(with_nulls_as_nan(given, self.contract.nullable), first)
        return columns.from_batch(_named(outputs, len(filled))).slice(0, len(rows))
