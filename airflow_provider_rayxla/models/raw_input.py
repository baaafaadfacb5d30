"""Converting the rows of a request to the Arrow table that batch prediction would read from a file of those rows."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_provider_rayxla.data.schema.arrays import to_arrow
from airflow_provider_rayxla.protocol.errors import DataError


def _among(names: Collection[Any], wanted: Collection[str] | None) -> list[Any]:
    """Rows with none of the wanted columns keep theirs, so that they are refused and not taken for no rows."""
    return [name for name in names if wanted is None or str(name) in wanted] or list(names)


def _by_column(rows: Any, wanted: Collection[str] | None) -> Mapping[Any, Any]:
    if isinstance(rows, pd.DataFrame):
        named = [name for name in rows.index.names if name is not None and name not in rows.columns]
        rows = rows.reset_index(named) if named else rows
        if not rows.columns.is_unique:
            raise DataError(f"The rows have two columns of one name, among {list(rows.columns)}.")
        return dict(rows.items())
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return dict(zip(rows.column_names, rows.columns, strict=True))
    if isinstance(rows, Mapping):
        are_columns = all(pd.api.types.is_list_like(item) and not isinstance(item, Mapping) for item in rows.values())
        return rows if rows and are_columns else _by_column([rows], wanted)
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        if rows and not any(rows):
            raise DataError("The rows have no columns.")
        names = dict.fromkeys(chain.from_iterable(rows))
        return {name: [row.get(name) for row in rows] for name in _among(names, wanted)}
    raise DataError(f"rows is a {type(rows).__name__}, but must be a DataFrame, an Arrow table or a list of dicts.")


def _array(values: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(values, "ndim", 1) > 1:
        return to_arrow(values)
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values, from_pandas=True)
        if not (isinstance(values, list) and pa.types.is_temporal(array.type)):
            return array
    return pa.array(map(_text, values), pa.string())


def _text(value: Any) -> str | None:
    """The text for a time, or for a value in a column of mixed types, as batch prediction writes it for such rows."""
    if pd.isna(value) is True:
        return None
    if isinstance(value, str) or hasattr(value, "isoformat"):
        return str(value if isinstance(value, str) else value.isoformat())
    return json.dumps(value.tolist() if hasattr(value, "tolist") else value, ensure_ascii=False, default=str)


def to_table(rows: Any, wanted: Collection[str] | None = None) -> pa.Table:
    """With `wanted`, other columns are not converted."""
    arrays, found = {}, _by_column(rows, wanted)
    for name in _among(found, wanted):
        try:
            arrays[str(name).encode().decode()] = _array(found[name])
        except UnicodeEncodeError as error:
            # JSON allows half of a surrogate pair, as in "\ud83d", where a client has cut an emoji in two.
            character = error.object[error.start]
            raise DataError(f"The column {name!a} has {character!a}, which is only half of a character.") from None
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise DataError(f"The columns have different lengths: {lengths}. Pass a single row in a list.")
    return pa.table(arrays)
