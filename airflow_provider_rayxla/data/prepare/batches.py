"""Raw rows in the `batch_format` that a transform gets.

In pandas and NumPy, a null changes the dtype of an integer or boolean column. The dtype is therefore chosen for the
whole dataset (`RawColumn.null_form`), so that it does not depend on whether this batch happens to hold a null.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema.arrays import is_number, to_numpy
from airflow_provider_rayxla.data.schema.conversions import magnitude
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT


def with_floats(table: pa.Table, raw: Sequence[RawColumn]) -> pa.Table:
    """Convert integer columns that have nulls, and columns of nulls alone, to float64, as pandas would read them."""
    floats = {column.name for column in raw if column.null_form == "float"}
    arrays, fields = table.columns, list(table.schema)
    for index, field in enumerate(table.schema):
        if pa.types.is_null(field.type) or (field.name in floats and pa.types.is_integer(field.type)):
            try:
                arrays[index] = arrays[index].cast(pa.float64())
                fields[index] = pa.field(field.name, pa.float64())
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"The column {field.name!r} was float64 for the transform in training, which would round a value "
                    f"here. Train on data that has such values, or read it as text. {error}"
                ) from None
    schema = pa.schema(fields, table.schema.metadata)
    return table if schema == table.schema else pa.Table.from_arrays(arrays, schema=schema)


def first_nulls(table: pa.Table, raw: Sequence[RawColumn]) -> list[str]:
    """Name the integer columns that have a null here but had none in training, and that float64 can hold exactly."""
    whole = {column.name for column in raw if column.type.startswith(("int", "uint")) and not column.nulls}
    pairs = zip(table.column_names, table.columns, strict=True)
    gaps = ((name, values) for name, values in pairs if values.null_count and name in whole)
    return [name for name, values in gaps if pa.types.is_integer(values.type) and magnitude(values) <= EXACT_IN_FLOAT]


def _holds_long_numbers(values: pa.ChunkedArray) -> bool:
    """Whether the column has lists of integers that include both a null and a value which a float would round."""
    while pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        values = pc.list_flatten(values)
    return bool(pa.types.is_integer(values.type) and values.null_count and magnitude(values) > EXACT_IN_FLOAT)


def _needs_own_conversion(values: pa.ChunkedArray, form: str | None) -> bool:
    """Whether Arrow's default conversion would turn integers into floats, or give a dtype that varies by batch."""
    plain = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    has_keys = "struct<" in str(values.type) or "map<" in str(values.type)
    return bool(values.null_count or form) if plain else has_keys or _holds_long_numbers(values)


def _series(values: pa.ChunkedArray) -> Any:
    if pa.types.is_integer(values.type):
        nullable = pd.api.types.pandas_dtype(str(values.type).replace("uint", "UInt").replace("int", "Int"))
        return values.to_pandas(types_mapper={values.type: nullable}.get)
    if pa.types.is_map(values.type):
        return pd.Series(values.to_pylist(), dtype=object)
    return values.to_pandas(integer_object_nulls=True).astype(object)


def to_frame(table: pa.Table, raw: Sequence[RawColumn] = ()) -> pd.DataFrame:
    """Convert a table to a DataFrame without rounding any integer."""
    if not raw and all(is_number(values.type) and not values.null_count for values in table.columns):
        # This is the usual output of online prediction, where `to_pandas` would take as long as a small model.
        return pd.DataFrame(dict(zip(table.column_names, map(np.array, table.columns), strict=True)), copy=False)
    forms, frame = {column.name: column.null_form for column in raw}, table.to_pandas(use_threads=False)
    for name, values in zip(table.column_names, table.columns, strict=True):
        if _needs_own_conversion(values, forms.get(name)):
            frame[name] = _series(values)
    return frame


def exact_arrays(table: pa.Table, raw: Sequence[RawColumn]) -> dict[str, Any]:
    """Return the columns that no NumPy dtype can hold exactly, as arrays of Python objects."""
    forms = {column.name: column.null_form for column in raw}
    return {
        name: _series(values).to_numpy(object, copy=True, na_value=None)
        for name, values in zip(table.column_names, table.columns, strict=True)
        if _needs_own_conversion(values, forms.get(name))
    }


def to_batch(table: pa.Table, batch_format: str, raw: Sequence[RawColumn]) -> Any:
    if batch_format == "pyarrow":
        return table
    table = with_floats(table, raw)
    if batch_format == "pandas":
        return to_frame(table, raw)
    exact = exact_arrays(table, raw)
    return {
        name: exact[name] if name in exact else np.array(to_numpy(values.combine_chunks()))
        for name, values in zip(table.column_names, table.columns, strict=True)
    }
