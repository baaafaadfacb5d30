"""Keeps every digit of long whole numbers in the Ray Dataset that `fit` gets.

Ray's rows and DataFrames are exact. Its NumPy batches, which are its default, turn whole numbers with a null among them
into floats, and so round ids above 2^53. Ray has no setting for that, so its conversion is wrapped.
"""

from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.data.prepare import batches
from airflow_provider_rayxla.protocol.contract import RawColumn

_SETTING = "rayxla_exact_columns"


def keep_exact(rows: Any, raw: list[RawColumn]) -> None:
    """Have the Ray Dataset `rows` give such columns to NumPy as a transform gets them, in Python's own numbers."""
    nested = [column for column in raw if "<" in column.type and "int64" in column.type and not column.is_text]
    if at_risk := [*nested, *(column for column in raw if column.null_form == "nullable")]:
        rows.context.set_config(_SETTING, _ExactColumns(at_risk))


class _ExactColumns:
    """Making one wraps the conversion in this process. Ray sends a Dataset's context to each of its tasks, and so
    makes one there too."""

    def __init__(self, columns: list[RawColumn]) -> None:
        from ray.data.block import BlockAccessor  # takes seconds, which a job without `fit` saves

        self.columns = columns
        accessor: Any = type(BlockAccessor.for_block(pa.table({})))
        original = getattr(accessor.to_numpy, "__wrapped__", accessor.to_numpy)

        def to_numpy(block: Any, columns: Any = None) -> Any:
            arrays, table = original(block, columns), block.to_arrow()
            if not isinstance(arrays, dict):
                return arrays
            found = [column.name for column in self.columns if column.name in arrays]
            return arrays | batches.exact_arrays(table.select(found), self.columns)

        to_numpy.__wrapped__ = original  # type: ignore[attr-defined]
        accessor.to_numpy = to_numpy

    def __reduce__(self) -> tuple[Any, ...]:
        return _ExactColumns, (self.columns,)
