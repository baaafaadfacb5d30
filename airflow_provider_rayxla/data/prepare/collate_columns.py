"""Prepared columns as the NumPy arrays that `collate` gets, in the forms that `protocol/null_forms.py` describes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema.arrays import is_list, is_tensor_type, to_numpy
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.null_forms import EXACT, EXACT_IN_FLOAT, FLOAT


def has_nulls(column: pa.Array) -> bool:
    """Whether any row is null, or any item within a row's lists."""
    return bool(column.null_count) or (is_list(column.type) and has_nulls(column.flatten()))


def _innermost(column: pa.Array) -> pa.Array:
    return _innermost(column.flatten()) if is_list(column.type) else column


def _is_long(items: pa.Array) -> bool:
    """Whether there is an integer that float64 would round."""
    if not pa.types.is_integer(items.type) or items.type.bit_width < 64:
        return False
    return any(abs(end or 0) > EXACT_IN_FLOAT for end in pc.min_max(items).as_py().values())


def _objects(values: list[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _items(items: pa.Array, form: str) -> NDArray[Any]:
    if pa.types.is_floating(items.type):
        return to_numpy(items)
    return _objects(items.to_pylist()) if form == EXACT else to_numpy(items.cast(pa.float64(), safe=False))


def _tensor(column: pa.Array, form: str) -> NDArray[Any]:
    """Convert fixed-size lists to one array. A row that is null as a whole gets a null for each of its elements."""
    if not is_list(column.type):
        return _items(column, form)
    items = _tensor(column.flatten(), form)
    shape = (column.type.list_size, *items.shape[1:])
    result = np.full((len(column), *shape), None if items.dtype.hasobject else np.nan, items.dtype)
    result[to_numpy(column.is_valid())] = items.reshape(-1, *shape)
    return result


def _ragged(column: pa.Array, form: str) -> NDArray[Any]:
    if not is_list(column.type):
        return _items(column, form)
    items, rows, start = np.array(_ragged(column.flatten(), form)), [], 0
    for length in pc.list_value_length(column).to_pylist():
        rows.append(None if length is None else items[start : start + length])
        start += length or 0
    return _objects(rows)


def for_collate(name: str, column: pa.Array, form: str | None) -> NDArray[Any]:
    """Convert a column, representing its nulls as `form` says.

    Without a `form`, the column keeps its own type, unless it has a null that this type cannot hold.
    """
    items, is_tensor = _innermost(column), is_tensor_type(column.type)
    if pa.types.is_nested(items.type):
        # These are structs or maps. By default, Arrow would turn an integer field into floats in just those batches
        # where it has a null.
        return np.asarray(column.to_pandas(integer_object_nulls=True), dtype=object)
    if form is None and (has_nulls(column) if is_tensor else items.null_count and pa.types.is_integer(items.type)):
        form = EXACT if _is_long(items) else FLOAT
    if form is None or not (is_tensor_type(items.type) or pa.types.is_null(items.type)):
        return to_numpy(column)
    if form == FLOAT and _is_long(items):
        raise DataError(
            f"The column {name!r} has a whole number above 2**53, which would lose digits: it had nulls in training, "
            "so collate gets it as float64. Fill its nulls or make it text in the transform, or train on a dataset "
            "that has such numbers and was made with refresh=True."
        )
    return _tensor(column, form) if is_tensor else _ragged(column, form)
