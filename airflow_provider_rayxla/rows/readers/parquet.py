"""Parquet, by batches."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayxla.rows.readers.source import Refusal, Source

_PROBE_ROWS = 256
_USUAL_FOOTER_BYTES = 64 << 10
_UNNAMED_INDEX = "__index_level_0__"


@contextmanager
def _unpacked(source: Source) -> Iterator[Path]:
    """Parquet is read from its end, which gzip cannot do."""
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
    if (wanted := source.options.get("columns")) and set(wanted) <= set(schema.names):
        return list(wanted)
    # pandas stores the row numbers of a filtered frame, so they are in some files of a source and not in others.
    return [field.name for field in schema if field.name != _UNNAMED_INDEX or not pa.types.is_integer(field.type)]


def _batch_rows(file: pq.ParquetFile, columns: list[str], most_bytes: int) -> int:
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    row_bytes = max((group.total_byte_size / group.num_rows for group in groups if group.num_rows), default=1)
    if file.metadata.num_rows > _PROBE_ROWS:
        # The stored size says little about values that a dictionary or run lengths encode.
        rows = max(1, min(_PROBE_ROWS, int(most_bytes / max(row_bytes, 1))))
        probe = next(file.iter_batches(rows, columns=columns, use_threads=False))
        row_bytes = max(row_bytes, probe.nbytes / max(len(probe), 1))
    return max(1, int(most_bytes / max(row_bytes, 1)))


def read_parquet(source: Source) -> Iterator[pa.Table]:
    with _unpacked(source) as path:
        if not path.stat().st_size:
            return
        try:
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                columns = _columns(source, file.schema_arrow)
                rows = min(_batch_rows(file, columns, source.block_bytes), max(file.metadata.num_rows, 1))
                for batch in file.iter_batches(rows, columns=columns, use_threads=False):
                    # With pandas' metadata, some columns would reach the transform as an index.
                    yield pa.Table.from_batches([batch]).replace_schema_metadata()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            cause = " ".join(str(error).split())
            raise Refusal(f"it is cut off, damaged or not Parquet. Write it again or set format. {cause}") from None


def _extremes(metadata: pq.FileMetaData, field: pa.Field) -> pa.Array:
    """Three values that stand for a column: its least, its greatest, and a null if it has one."""
    if pa.types.is_dictionary(field.type):
        raise ValueError("categories are in the data")
    if not (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)):
        return pa.nulls(3, field.type)
    (index,) = (index for index in range(metadata.num_columns) if metadata.schema.column(index).path == field.name)
    groups = [metadata.row_group(number).column(index).statistics for number in range(metadata.num_row_groups)]
    if not all(group and group.has_null_count and (group.has_min_max or not group.num_values) for group in groups):
        raise ValueError("no statistics")
    bounds = [bound for group in groups if group.has_min_max for bound in (group.min, group.max)]
    least, greatest = min(bounds, default=None), max(bounds, default=None)
    return pa.array([least, greatest, None if any(group.null_count for group in groups) else least], field.type)


def outline(source: Source, read_end: Callable[[int], bytes]) -> pa.Table:
    """From the footer alone, a few rows with the file's types, and the range and nulls of its whole numbers.

    Raises ValueError if the footer does not tell.
    """
    end = read_end(_USUAL_FOOTER_BYTES)
    if not end.endswith(b"PAR1") or source.options.keys() & {"column_types", "date_formats"}:
        raise ValueError("the values decide")
    size = int.from_bytes(end[-8:-4], "little") + 8
    file = pq.ParquetFile(pa.BufferReader(end if size <= len(end) else read_end(size)))
    if not file.metadata.num_rows:
        raise ValueError("no rows")
    schema = file.schema_arrow
    return pa.table({name: _extremes(file.metadata, schema.field(name)) for name in _columns(source, schema)})
