"""Writing a shard's rows as Parquet, and reading them back.

Parquet cannot store a struct without fields, so such a struct gets a placeholder field that is removed on reading.
"""

import pyarrow as pa
import pyarrow.parquet as pq

_EMPTY = pa.struct([])
_FILLED = pa.struct([("rayxla.empty", pa.null())])


def _swapped(kind: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    if kind == old:
        return new
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_swapped(field.type, old, new)) for field in kind)
    return pa.list_(_swapped(kind.value_type, old, new)) if pa.types.is_list(kind) else kind


def _cast(table: pa.Table, old: pa.DataType, new: pa.DataType) -> pa.Table:
    schema = pa.schema(field.with_type(_swapped(field.type, old, new)) for field in table.schema)
    return table if schema == table.schema else table.cast(schema)


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # Dictionaries pay off for text and whole numbers. On floats they only cost time.
    repetitive = [f.name for f in table.schema if not pa.types.is_floating(f.type) and not pa.types.is_nested(f.type)]
    options = {"compression": "snappy", "use_dictionary": repetitive, "write_statistics": repetitive}
    pq.write_table(_cast(table, _EMPTY, _FILLED), sink, **options)
    return bytes(sink.getvalue().to_pybytes())


def decode(data: bytes) -> pa.Table:
    return _cast(pq.ParquetFile(pa.py_buffer(data)).read(), _FILLED, _EMPTY)
