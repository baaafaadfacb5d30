"""Keeps every digit of long whole numbers in the Ray Dataset that `fit` gets.

Ray's rows and DataFrames are exact. Its NumPy batches, which are its default, turn whole numbers with a null among them
into floats, and so round ids above 2^53. Ray has no setting for that, so its conversion is wrapped.
"""

from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.data.prepare import batches
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.upstream import ray_data

_SETTING = "rayxla_exact_columns"


def keep_exact(rows: Any, raw: list[RawColumn]) -> None:
    """Have the Ray Dataset `rows` give such columns to NumPy as a transform gets them, in Python's own numbers."""
    nested = [column for column in raw if "<" in column.type and "int64" in column.type and not column.is_text]
    if at_risk := [*nested, *(column for column in raw if column.null_form == "nullable")]:
        rows.context.set_config(_SETTING, _ExactColumns(at_risk))


class _ExactColumns:
    """Creating this object patches the conversion in the current process.

    Ray pickles a Dataset's context for each of its tasks. With this object in the context, unpickling patches the
    task's process too.
    """

    def __init__(self, columns: list[RawColumn]) -> None:
        self.columns = columns
        ray_data.correct_numpy_batches(self._exact)

    def _exact(self, block: pa.Table, batch: dict[str, Any]) -> dict[str, Any]:
        present = [column.name for column in self.columns if column.name in batch]
        return batch | batches.exact_arrays(block.select(present), self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ExactColumns, (self.columns,)
