"""Prepared columns: converting what a transform returns to Arrow, and finding one schema for several batches."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema.arrays import is_list, is_tensor_type, to_arrow, to_numpy
from airflow_provider_rayxla.data.schema.widening import check_digits_kept, wider_type
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Column
from airflow_provider_rayxla.protocol.errors import DataError


def _fixed(column: pa.Array) -> pa.Array:
    """Store lists of numbers that all have the same length as a tensor, which is a fixed-size list."""
    if not is_list(column.type) or column.null_count:
        return column
    shortest, longest = (value.as_py() for value in pc.min_max(pc.list_value_length(column)).values())
    items = _fixed(pc.list_flatten(column))
    if shortest != longest or not shortest or not is_tensor_type(items.type):
        return column
    return pa.FixedSizeListArray.from_arrays(items, shortest)


def _normal(column: Any) -> pa.Array:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if column.null_count == len(column):
        return pa.nulls(len(column))
    if isinstance(column.type, pa.FixedShapeTensorType):
        return to_arrow(column.to_numpy_ndarray())
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    return _fixed(column)


def _column(name: Any, values: Any) -> pa.Array:
    try:
        if type(values) is np.ndarray and values.dtype.kind in "biuf" and values.size:
            return to_arrow(values)
        return _normal(values if isinstance(values, pa.Array | pa.ChunkedArray) else to_arrow(values))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"The column {name!r} cannot be stored: {error}. Give it one type, such as a number.") from None


def from_batch(batch: Any) -> pa.Table:
    """Convert what a transform returned to a table. A DataFrame's named index levels are kept as columns."""
    if isinstance(batch, pd.DataFrame):
        if named := [name for name in batch.index.names if name is not None and name not in batch.columns]:
            batch = batch.reset_index(named)
        pairs = list(batch.items())
    elif isinstance(batch, pa.Table | pa.RecordBatch):
        pairs = list(zip(batch.column_names, batch.columns, strict=True))
    elif isinstance(batch, Mapping):
        pairs = list(batch.items())
    else:
        raise DataError(f"The transform returned {type(batch).__name__}, not a DataFrame, an Arrow table or a dict.")
    columns = {str(name): _column(name, values) for name, values in pairs}
    if len(columns) < len(pairs):
        raise DataError(f"The transform returned two columns of one name, among {[name for name, _ in pairs]}.")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise DataError(f"The transform returned columns of different lengths: {lengths}.")
    return pa.table(columns)


def common_schema(schemas: Iterable[tuple[str, pa.Schema]], *, optional_columns: bool) -> pa.Schema:
    """Return the narrowest schema that holds all values. Each schema comes with its file's name, for messages."""
    types: dict[str, tuple[str, pa.DataType]] = {}
    first: tuple[str, set[str]] | None = None
    for source, schema in schemas:
        first = first or (source, set(schema.names))
        if (odd := first[1] ^ set(schema.names)) and not optional_columns:
            raise DataError(
                f"{first[0]} and {source} give different columns: {sorted(odd)} are in only one of them. "
                "Select or fill the columns in the transform."
            )
        for column in schema:
            origin, known = types.setdefault(column.name, (source, column.type))
            try:
                common = wider_type(known, column.type)
            except pa.ArrowException:
                raise DataError(
                    f"The column {column.name!r} is {known} in {origin}, but {column.type} in {source}. "
                    "Set its type in read_options['column_types'], or convert it in the transform."
                ) from None
            types[column.name] = (origin if common == known else source, common)
    return pa.schema((name, kind) for name, (_, kind) in types.items())


def among(names: Iterable[str], table: pa.Table) -> list[str]:
    """Those of the names that the table has. `column_names` builds a new list each time, so never ask it in a loop."""
    present = set(table.column_names)
    return [name for name in names if name in present]


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast a table to a schema from `common_schema`, with nulls for absent columns. Refuse to change a value."""
    if table.schema == schema:
        return table
    columns, present = [], set(table.column_names)
    for wanted in schema:
        if wanted.name not in present or table[wanted.name].null_count == len(table):
            columns.append(pa.nulls(len(table), wanted.type))
            continue
        try:
            check_digits_kept(table[wanted.name], wanted.type)
            columns.append(table[wanted.name].cast(wanted.type))
        except pa.ArrowException as error:
            raise DataError(
                f"The column {wanted.name!r} is {wanted.type} in some files, which would change others' values: {error}"
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def concatenate(tables: Sequence[tuple[str, pa.Table]], *, optional_columns: bool) -> pa.Table:
    """Join tables in their `common_schema`. Each comes with a name, for messages."""
    if all(table.schema == tables[0][1].schema for _, table in tables):
        return pa.concat_tables(table for _, table in tables)
    schema = common_schema(((name, table.schema) for name, table in tables), optional_columns=optional_columns)
    return pa.concat_tables(conform(table, schema) for _, table in tables)


def without_dictionaries(table: pa.Table) -> pa.Table:
    """Replace categories by their values, so that tables with different ones can be concatenated."""
    values = (c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table.columns)
    return pa.table(list(values), table.column_names)


def in_order(raw: Sequence[RawColumn], *tables: pa.Table) -> pa.Table:
    """The tables side by side, in the order of `raw`. Of two columns of one name, the later one is kept."""
    found = {name: values for table in tables for name, values in zip(table.column_names, table.columns, strict=True)}
    return pa.table({**{column.name: found[column.name] for column in raw if column.name in found}, **found})


def close_values(one: NDArray[Any], other: NDArray[Any], share_of_range: float = 1e-6) -> NDArray[np.bool_]:
    """Compare two arrays of rows by features. Return for each value whether it is equal up to rounding errors."""
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return np.asarray(one == other)
    # The absolute tolerance scales with the feature's range. With a fixed one, values that are tiny or close together
    # would all count as equal.
    known = np.isfinite(one)
    spread = one.max(axis=0, where=known, initial=-np.inf) - one.min(axis=0, where=known, initial=np.inf)
    margin = share_of_range * np.where(np.isfinite(spread), spread, 0)
    return np.asarray(np.isclose(one, other, 8 * np.finfo(one.dtype).eps, margin, equal_nan=True))


def close(one: NDArray[Any], other: NDArray[Any], share_of_range: float = 1e-6) -> NDArray[np.bool_]:
    """For each feature, whether all its values are close."""
    return np.asarray(close_values(one, other, share_of_range).all(axis=0))


def same_values(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    if len(one) == len(other) == one.null_count == other.null_count:
        return True
    if "float" in str(one.type) or "double" in str(one.type):
        with suppress(TypeError, ValueError):
            a, b = (to_numpy(values.combine_chunks()) for values in (one, other))
            if a.dtype.kind == "f":
                return a.shape == b.shape and bool(close(a, b).all())
    return bool(one.equals(other) or (one.type != other.type and one.to_pylist() == other.to_pylist()))


def same_tables(one: pa.Table, other: pa.Table) -> bool:
    names = one.column_names
    return names == other.column_names and all(same_values(one[name], other[name]) for name in names)


def _nulls(column: pa.Array) -> int:
    inner = _nulls(pc.list_flatten(column)) if is_list(column.type) else 0
    return int(column.null_count) + inner


def describe(table: pa.Table) -> dict[str, Column]:
    return {
        field.name: {"type": str(field.type), "tensor": is_tensor_type(field.type), "nulls": _nulls(table[field.name])}
        for field in table.schema
    }


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def slices(table: pa.Table, most_bytes: int) -> list[pa.Table]:
    count = max(1, math.ceil(table.nbytes / most_bytes))
    rows = max(1, math.ceil(len(table) / count))
    return [table.slice(start, rows) for start in range(0, len(table), rows)]
