"""Cutting prepared rows into batches for a model, and turning what `predict_step` returns into columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare.collate_columns import for_collate
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.contract import Contract
from airflow_provider_rayxla.protocol.dataset import CARRIED, Column
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors


def model_inputs(
    facts: Mapping[str, Column], kept: Sequence[str], *, collated: bool, of_script: bool = False
) -> list[str]:
    """The columns that the model gets. Without `collate`, those `keep_columns` that cannot be tensors are left out."""
    names = [name for name in facts if not name.startswith(CARRIED)]
    if collated:
        return names
    names = [name for name in names if name not in kept or facts[name]["tensor"]]
    try:
        check_tensors({name: facts[name] for name in names if name not in kept}, of_script=of_script)
    except DataError as error:
        if of_script:
            raise
        raise DataError(f"{error.message} If one is a label that is not known yet, pass feature_columns.") from None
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

    def __call__(self, table: pa.Table, inputs: list[str], keep: Sequence[str], start: int = 0) -> pa.Table:
        given, size = table.select(inputs), self.batch_size
        parts = [self._predict(given.slice(at, size), start + at) for at in range(0, len(table), size)]
        output = columns.concatenate([("a batch", part) for part in parts], optional_columns=False)
        for name in reversed(dict.fromkeys(keep)):
            if name in output.column_names:
                raise ConfigurationError(f"{name!r} is both in keep_columns and returned by predict_step.")
            output = output.add_column(0, name, table[CARRIED + name if CARRIED + name in table.column_names else name])
        return output

    def _predict(self, rows: pa.Table, first: int = 0) -> pa.Table:
        # XLA compiles anew for each shape, so a short batch is filled up with copies of its last row.
        filled = rows.take(np.minimum(np.arange(self.batch_size), len(rows) - 1)) if self.pad else rows
        pairs = zip(filled.column_names, filled.columns, strict=True)
        forms = self.contract.forms
        given = {name: np.array(for_collate(name, values.combine_chunks(), forms.get(name))) for name, values in pairs}
        try:
            outputs = self.step(given, first)
        except KeyError as error:
            if not (error.args and error.args[0] in self._trained.names and error.args[0] not in given):
                raise
            raise DataError(
                f"The model reads {error.args[0]!r}, which cannot be made from its feature_columns alone. Pass "
                "feature_columns with the raw columns that it comes from, and give the rows those."
            ) from error
        return columns.from_batch(_named(outputs, len(filled))).slice(0, len(rows))
