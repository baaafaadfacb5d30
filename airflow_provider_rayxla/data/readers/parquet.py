"""Reading Parquet files in batches, and learning their columns from the footer alone."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayxla.data.readers import ray_tensors, table_files
from airflow_provider_rayxla.data.readers.parquet_batches import read_batches
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal

_USUAL_FOOTER_BYTES = 64 << 10
_UNNAMED_INDEX = "__index_level_0__"


@contextmanager
def _unpacked(source: Source) -> Iterator[Path]:
    """Yield the path of a file that is not gzipped. Parquet is read from its end, and gzip cannot seek there."""
    if not source.is_gzip():
        yield source.path
        return
    with tempfile.NamedTemporaryFile(prefix="rayxla-") as copy, source.open() as file:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


def _columns(source: Source, schema: pa.Schema) -> list[str]:
    if twice := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
        raise Refusal(f"two columns are named {twice[0]!r}. Write the file with distinct names.")
    if source.view.schema is not None:
        return table_files.stored_columns(source.view.schema, schema)
    if (wanted := source.options.get("columns")) and set(wanted) <= set(schema.names):
        return list(wanted)
    # pandas stores the index of a filtered frame as a column. It is left out, or some files of a source would have a
    # column that others lack.
    return [field.name for field in schema if field.name != _UNNAMED_INDEX or not pa.types.is_integer(field.type)]


def _int96_columns(file: pq.ParquetFile) -> list[str]:
    return [column.path for column in file.schema if column.physical_type == "INT96"]


def _int96_unit(source: Source, path: Path, numbers: range) -> str:
    """Choose the unit for INT96 timestamps: nanoseconds if all values fit, and otherwise microseconds.

    Nanoseconds reach only from 1677 to 2262, and Arrow silently wraps around outside that range. Delta and Iceberg
    tables always have microseconds.
    """
    with pq.ParquetFile(path) as fine, pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as wide:
        if not (names := _int96_columns(fine)) or source.view.schema is not None:
            return "us"
        pairs = zip(*(file.iter_batches(row_groups=numbers, columns=names) for file in (fine, wide)), strict=True)
        return "ns" if all(one.cast(other.schema, safe=False).equals(other) for one, other in pairs) else "us"


def _numbered_index(source: Source, file: pq.ParquetFile) -> dict[str, range]:
    """Return each named RangeIndex, which pandas stores as metadata and not as a column.

    One without a name is only the row numbers, and is left out.
    """
    described = (file.schema_arrow.pandas_metadata or {}) if source.view.schema is None else {}
    ranges = (index for index in described.get("index_columns", ()) if isinstance(index, dict))
    found = {str(r["name"]): range(r["start"], r["stop"], r["step"]) for r in ranges if r["name"] is not None}
    for name in [name for name in found if len(found[name]) != file.metadata.num_rows]:
        source.note(f"left out the index {name!r}, which describes another frame. Write it with index=True.")
        del found[name]
    return {name: values for name, values in found.items() if name not in file.schema_arrow.names}


def _tables(source: Source, path: Path) -> Iterator[pa.Table]:
    metadata = pq.read_metadata(path)
    numbers = source.view.row_groups or range(metadata.num_row_groups)
    first = sum(metadata.row_group(number).num_rows for number in range(numbers.start))
    checks = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": _int96_unit(source, path, numbers)}
    with pq.ParquetFile(path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, **checks) as file:
        columns, index = _columns(source, file.schema_arrow), _numbered_index(source, file)
        for batch in read_batches(file, path, numbers, columns, source.block_bytes):
            table = batch
            for name, values in index.items():
                table = table.append_column(
                    name, pa.array(values.start + values.step * (first + np.arange(len(batch))))
                )
            yield _finished(source, table, first)
            first += len(batch)


def _finished(source: Source, table: pa.Table, first: int) -> pa.Table:
    return ray_tensors.as_lists(table) if source.view.schema is None else table_files.rows(table, source.view, first)


def read_parquet(source: Source) -> Iterator[pa.Table]:
    with _unpacked(source) as path:
        try:
            if path.stat().st_size:
                yield from _tables(source, path)
        except (ValueError, pa.ArrowNotImplementedError, OSError) as error:
            if "CLOUDPICKLE" in str(error):
                raise ray_tensors.pickled() from None
            cause = " ".join(str(error).split())
            raise Refusal(f"it is cut off, damaged or not Parquet. Write it again or set format. {cause}") from None


def _extremes(metadata: pq.FileMetaData, field: pa.Field, places: dict[str, int]) -> pa.Array:
    """Return three values that stand for a column: its minimum, its maximum, and a null if it has any.

    Only integers and booleans need real values, since only their form depends on their range and their nulls.
    """
    if pa.types.is_dictionary(field.type):
        raise ValueError("categories are in the data")
    if not (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)):
        return pa.nulls(3, field.type)
    index = places[field.name]
    groups = [metadata.row_group(number).column(index).statistics for number in range(metadata.num_row_groups)]
    if not all(group and group.has_null_count and (group.has_min_max or not group.num_values) for group in groups):
        raise ValueError("no statistics")
    bounds = [bound for group in groups if group.has_min_max for bound in (group.min, group.max)]
    least, greatest = min(bounds, default=None), max(bounds, default=None)
    return pa.array([least, greatest, None if any(group.null_count for group in groups) else least], field.type)


def footer(read_end: Callable[[int], bytes]) -> bytes:
    """Return the end of a file, including all its metadata. Raise ValueError if it is not plain Parquet."""
    end = read_end(_USUAL_FOOTER_BYTES)
    if not end.endswith(b"PAR1"):
        raise ValueError("not Parquet")
    size = int.from_bytes(end[-8:-4], "little") + 8
    return end if size <= len(end) else read_end(size)


def outline(source: Source, read_end: Callable[[int], bytes]) -> pa.Table:
    """Make a few rows from the footer alone, with the file's types and the range and nulls of its integers.

    Raise ValueError if the footer does not tell enough.
    """
    view = source.view
    by_values = source.options.keys() & {"column_types", "date_formats", "null_values"}
    if by_values or view.condition or view.deleted is not None:
        raise ValueError("the values decide")
    file = pq.ParquetFile(pa.BufferReader(footer(read_end)))
    if not file.metadata.num_rows or (_int96_columns(file) and view.schema is None):
        raise ValueError("no rows, or no unit")
    schema, places = file.schema_arrow, {column.path: index for index, column in enumerate(file.schema)}
    if len(places) < len(file.schema):
        raise ValueError("a name has two meanings")
    fields = [schema.field(name).with_nullable(True) for name in _columns(source, schema)]
    table = pa.table([_extremes(file.metadata, field, places) for field in fields], pa.schema(fields))
    for name, values in _numbered_index(source, file).items():
        table = table.append_column(name, pa.array([values[0], values[-1], values[0]]))
    return _finished(source, table, 0)
