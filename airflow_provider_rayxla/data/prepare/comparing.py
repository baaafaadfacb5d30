"""Comparing the results of two calls of a transform, feature by feature and up to rounding.

A feature is a column of single values, or one position in a column of tensors.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.schema.arrays import to_numpy
from airflow_provider_rayxla.protocol.errors import DataError

# A column's name, and a position in its tensors.
Feature = tuple[str, int]
# Stands for a difference that belongs to no one feature: which rows or columns there are.
SHAPE: Feature = ("", -1)

# Matrix products in float32 round differently for another number of rows, by up to this share of the values' range.
_ROUNDING = 1e-4
_MOST_SORT_KEYS = 32


def concatenated(tables: list[pa.Table]) -> pa.Table | None:
    """The rows of several results in one table, or None if their columns do not fit together."""
    if not (filled := [table for table in tables if len(table)]):
        return pa.table({})
    with suppress(DataError):
        return columns.concatenate([("", table) for table in filled], optional_columns=False)
    return None


def as_matrix(values: pa.ChunkedArray) -> NDArray[Any]:
    """A column as numbers, rows by features. Other values are numbered, so that equal ones get equal numbers."""
    array = values.combine_chunks()
    if pa.types.is_fixed_size_list(array.type) or pa.types.is_floating(array.type):
        matrix = to_numpy(array)
        if matrix.dtype.kind in "biuf":
            return matrix.reshape(len(array), -1)
    if pa.types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType) or array.type == pa.null():
        array = pa.array([repr(value) for value in array.to_pylist()])
    return to_numpy(array.dictionary_encode().indices.fill_null(-1)).reshape(-1, 1)


def _matrices(one: pa.Table, other: pa.Table) -> dict[str, tuple[NDArray[Any], NDArray[Any]]] | None:
    if len(one) != len(other) or (both := concatenated([one, other])) is None:
        return None
    pairs = zip(both.column_names, map(as_matrix, both.columns), strict=True)
    return {name: (matrix[: len(one)], matrix[len(one) :]) for name, matrix in pairs}


def features_where(name: str, chosen: NDArray[np.bool_]) -> set[Feature]:
    return {(name, at) for at in np.flatnonzero(chosen).tolist()}


def differing(one: pa.Table, other: pa.Table) -> set[Feature]:
    """The features that differ between rows at the same position."""
    if (matrices := _matrices(one, other)) is None:
        return {SHAPE}
    return {f for name, (a, b) in matrices.items() for f in features_where(name, ~columns.close(a, b, _ROUNDING))}


def differing_rows(one: pa.Table, other: pa.Table, ignored: set[Feature]) -> NDArray[np.bool_]:
    """For each position, whether the two rows differ in a feature that is not `ignored`."""
    if (matrices := _matrices(one, other)) is None:
        return np.ones(len(one), bool)
    found = np.zeros(len(one), bool)
    for name, (a, b) in matrices.items():
        counted = [at for at in range(a.shape[1]) if (name, at) not in ignored]
        found |= ~columns.close_values(a, b, _ROUNDING)[:, counted].all(axis=1)
    return found


def differing_in_any_order(one: pa.Table, other: pa.Table) -> set[Feature]:
    """The features that differ however the rows are ordered."""
    if (matrices := _matrices(one, other)) is None:
        return {SHAPE}
    found: set[Feature] = set()
    exact: list[tuple[NDArray[Any], NDArray[Any]]] = []
    for name, (a, b) in matrices.items():
        ours, theirs = np.sort(a, axis=0), np.sort(b, axis=0)
        found |= features_where(name, ~columns.close(ours, theirs, _ROUNDING))
        usable = np.flatnonzero((ours == theirs).all(axis=0) & (ours[0] != ours[-1]))
        exact += [(a[:, at], b[:, at]) for at in usable[: _MOST_SORT_KEYS - len(exact)]]
    if found or not exact:
        return found
    # Each feature has the same values, as quantile bins always do. They must also be combined into the same rows.
    first, second = (np.lexsort(keys) for keys in zip(*exact, strict=True))
    return set() if all(np.array_equal(a[first], b[second]) for a, b in exact) else {SHAPE}


def varying(table: pa.Table, neighbors: NDArray[np.bool_] | None = None) -> set[Feature]:
    """The features that differ between some row and the next. `neighbors` chooses among those pairs of rows."""
    first = np.arange(len(table) - 1) if neighbors is None else np.flatnonzero(neighbors)
    return differing(table.take(first), table.take(first + 1)) if len(first) else set()


def steps(values: pa.ChunkedArray) -> NDArray[Any]:
    """For each feature, whether it rises (1), falls (-1) or stays (0) from each row to the next."""
    matrix = as_matrix(values).astype(np.float32)
    before, after = matrix[:-1], matrix[1:]
    return np.where(np.isclose(before, after, _ROUNDING, 1e-6, equal_nan=True), 0, np.where(after > before, 1, -1))


def named(features: set[Feature]) -> str:
    """For a message that goes on with a verb in the singular."""
    names = sorted({name for name, _ in features - {SHAPE}})
    return f"its result for {', '.join(map(repr, names[:5]))}" if names else "which rows or columns it returns"
