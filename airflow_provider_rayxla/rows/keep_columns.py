"""Carrying raw columns, such as ids, past a transform that drops them, without ever pairing the wrong rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.protocol.dataset import CARRIED
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.rows.arrays import is_tensor_type, to_numpy
from airflow_provider_rayxla.rows.columns import from_batch


def _claimed_origins(result: Any, rows_out: int, rows_in: int) -> NDArray[np.int64] | None:
    """For each prepared row, its raw row: by a DataFrame's index, else by position."""
    if not isinstance(result, pd.DataFrame):
        return np.arange(rows_in) if rows_out == rows_in else None
    index = result.index
    usable = index.name is None and pd.api.types.is_integer_dtype(index) and index.min() >= 0 and index.max() < rows_in
    return index.to_numpy(np.int64) if usable else None


def _same(one: pa.Array, other: pa.Array) -> bool:
    if is_tensor_type(one.type) and one.type == other.type and not one.null_count + other.null_count:
        return bool(np.allclose(to_numpy(one), to_numpy(other), rtol=1e-5, atol=1e-7, equal_nan=True))
    return bool(one.equals(other))


def _origins(raw: pa.Table, result: Any, prepared: pa.Table, transform: Callable[[pa.Table], Any]) -> Any:
    claimed = _claimed_origins(result, len(prepared), len(raw))
    if claimed is None or not np.array_equal(claimed, np.arange(len(claimed))):
        return claimed
    # Rows numbered from 0 may also have been sorted or dropped and then renumbered. If they were not, the transform
    # gives each raw row the same values when it gets the rows backwards.
    backwards = transform(raw.take(np.arange(len(raw))[::-1]))
    again = from_batch(backwards)
    mirrored = _claimed_origins(backwards, len(again), len(raw)) if len(again) else None
    if mirrored is None or not np.array_equal(np.sort(len(raw) - 1 - mirrored), claimed):
        return None
    again = again.take(np.argsort(-mirrored, kind="stable"))
    alike = again.column_names == prepared.column_names
    return (
        claimed
        if alike
        and all(
            _same(a.combine_chunks(), b.combine_chunks()) for a, b in zip(again.columns, prepared.columns, strict=True)
        )
        else None
    )


def carry(
    names: Sequence[str], raw: pa.Table, result: Any, prepared: pa.Table, transform: Callable[[pa.Table], Any]
) -> pa.Table:
    """`prepared` with a copy of each named column: the raw one where its rows can be traced, else the transform's."""
    traced = any(name in raw.column_names for name in names)
    origins = _origins(raw, result, prepared, transform) if traced else None
    carried = prepared
    for name in names:
        if name in raw.column_names and origins is not None:
            column = from_batch({name: raw[name].take(origins)})[name]
        elif name in prepared.column_names:
            column = prepared[name]
        elif name in raw.column_names:
            raise ConfigurationError(
                f"keep_columns names {name!r}, which the transform drops, and its rows cannot be traced to the raw "
                "ones. Let the transform return that column, or a DataFrame that keeps its index."
            )
        else:
            near = did_you_mean(name, {*raw.column_names, *prepared.column_names})
            raise ConfigurationError(
                f"keep_columns names {name!r}, which is neither a raw nor a prepared column.{near}"
            )
        carried = carried.append_column(CARRIED + name, column)
    return carried
