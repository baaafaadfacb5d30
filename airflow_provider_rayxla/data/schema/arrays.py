"""Converting columns of any number of dimensions between NumPy and Arrow. Tensors are nested fixed-size lists."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_tensor_type(kind: pa.DataType) -> bool:
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return is_number(kind) or bool(pa.types.is_boolean(kind))


def to_arrow(values: Any) -> pa.Array:
    """Convert an array, a tensor, a pandas Series or a list. Its items may be arrays themselves."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if isinstance(values, np.ndarray) and values.ndim > 1:
        column = pa.array(np.ascontiguousarray(values).reshape(-1))
        for size in reversed(values.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        return column
    first = next(iter(values), None)
    if getattr(first, "ndim", 0) and len({getattr(item, "shape", None) for item in values}) == 1 and first.shape[0]:  # type: ignore[union-attr]
        return to_arrow(np.stack([np.asarray(item) for item in values]))
    if getattr(first, "ndim", 0) > 1:
        return pa.array([None if item is None else _rows(np.asarray(item)) for item in values])
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        if not all(row is None or (type(row) is list and all(map(_is_pair, row))) for row in values):
            raise
    # pandas represents a row of a map column as a list of (key, value) tuples.
    return pa.array([row and [{"key": key, "value": value} for key, value in row] for row in values])


def _is_pair(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2


def _rows(array: NDArray[Any]) -> Any:
    return [_rows(row) for row in array] if array.ndim > 1 else array


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """Convert a column, without a copy where its type allows. Text, bytes and ragged lists give arrays of objects."""
    shape, items = [len(column)], column
    while pa.types.is_fixed_size_list(items.type) and not items.null_count:
        shape.append(items.type.list_size)
        items = items.flatten()
    array: NDArray[Any] = items.to_numpy(zero_copy_only=False).reshape(shape)
    return array
