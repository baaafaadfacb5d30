"""The statistics of a table's columns."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema.arrays import is_list, is_tensor_type
from airflow_provider_rayxla.protocol.dataset import CARRIED
from airflow_provider_rayxla.protocol.statistics import Statistics, finite

# A vector up to this length is assumed to hold separate features, and each gets its own statistics. A longer one is
# assumed to be an image or an embedding.
_MOST_FEATURES = 32


def _is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or types.is_boolean(kind))


def _of(values: pa.ChunkedArray, absent: int) -> Statistics:
    """Measure flat values. `absent` is the number of null lists that they came with, each counted as one null."""
    total = len(values) + absent
    if not _is_number(values.type):
        return Statistics(total, values.null_count + absent)
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    elif pa.types.is_decimal(values.type) or pa.types.is_float16(values.type):
        values = values.cast(pa.float64(), safe=False)
    mean = pc.mean(values).as_py()
    if mean is not None and finite(mean) is None:
        values = values.filter(pc.is_finite(values))
        mean = pc.mean(values).as_py()
    nulls = total - len(values) + values.null_count
    if nulls == total:
        return Statistics(total, nulls)
    ends = pc.min_max(values).as_py()
    low, high = float(ends["min"]), float(ends["max"])
    if low == high:
        return Statistics(total, nulls, low, high, low, 0.0)
    return Statistics(total, nulls, low, high, finite(mean), finite(pc.stddev(values).as_py()))


def _column(name: str, values: pa.ChunkedArray) -> Iterator[tuple[str, Statistics]]:
    kind, absent = values.type, 0
    while is_list(values.type):
        absent, values = absent + values.null_count, pc.list_flatten(values)
    if pa.types.is_fixed_size_list(kind) and 0 < kind.list_size <= _MOST_FEATURES and _is_number(kind.value_type):
        yield from ((f"{name}[{at}]", _of(values[at :: kind.list_size], absent)) for at in range(kind.list_size))
    elif is_list(kind) and not is_tensor_type(kind):
        yield name, replace(_of(values, absent), null_items=values.null_count)
    else:
        yield name, _of(values, absent)


def measure(table: pa.Table) -> dict[str, Statistics]:
    names = (name for name in table.column_names if not name.startswith(CARRIED))
    return dict(pair for name in names for pair in _column(name, table[name]))
