"""Reading the tensor columns that Ray Data writes as nested lists, whether or not this process has imported Ray."""

import json
import math
from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.data.refusals import Refusal

_FIXED = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_RAGGED = b"ray.data.arrow_variable_shaped_tensor"


def pickled() -> Refusal:
    return Refusal(
        "Ray 2.49 to 2.54 pickled the shape of its tensors, and sources are never unpickled. "
        "Write it again with a later Ray."
    )


def _extension(field: pa.Field) -> tuple[bytes, bytes]:
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name.encode(), field.type.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b""), metadata.get(b"ARROW:extension:metadata", b"")


def _fixed(flat: pa.Array, shape: list[int]) -> pa.Array:
    size = math.prod(shape)
    values = flat.cast(pa.list_(flat.type.value_type, size))
    items = values.values.slice(values.offset * size, len(flat) * size)
    for length in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, length)
    return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=flat.is_null()) if shape else items


def _ragged(stored: pa.Array, dimensions: int) -> pa.Array:
    def nested(row: Any) -> Any:
        return row["data"].values.to_numpy(zero_copy_only=False).reshape(row["shape"].as_py()).tolist()

    kind = stored.type["data"].type.value_type
    for _ in range(dimensions):
        kind = pa.list_(kind)
    return pa.array([nested(row) if row.is_valid else None for row in stored], kind)


def as_lists(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        name, described = _extension(field)
        if name in (*_FIXED, _RAGGED):
            try:
                shape = json.loads(described)
            except ValueError:
                raise pickled() from None
            values = table[index].combine_chunks()
            values = getattr(values, "storage", values)
            table = table.set_column(index, field.name, (_ragged if name == _RAGGED else _fixed)(values, shape))
    return table
