"""The patch of Ray Data's conversion of an Arrow block to a NumPy batch, for which Ray has no setting."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa


def correct_numpy_batches(correct: Callable[[pa.Table, dict[str, Any]], dict[str, Any]]) -> None:
    """From now on, this process gives `correct(block, batch)` for each NumPy batch. A later call replaces this one."""
    # Importing Ray Data takes seconds, which a job that does not use it saves.
    from ray.data.block import BlockAccessor

    accessor: Any = type(BlockAccessor.for_block(pa.table({})))
    original = getattr(accessor.to_numpy, "__wrapped__", accessor.to_numpy)

    def to_numpy(block: Any, columns: Any = None) -> Any:
        batch = original(block, columns)
        # For a single column, Ray returns a bare array.
        return correct(block.to_arrow(), batch) if isinstance(batch, dict) else batch

    to_numpy.__wrapped__ = original  # type: ignore[attr-defined]
    accessor.to_numpy = to_numpy
