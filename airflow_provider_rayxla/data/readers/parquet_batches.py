"""Reading a Parquet file in batches of a bounded size in memory, which its size on disk says little about."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_PROBE_ROWS = 256
# Text and lists can grow anywhere in a file, with nothing in its footer to show it. So they are read in such steps.
_MOST_UNEVEN_ROWS = 4096


def _batch_rows(file: pq.ParquetFile, numbers: range, columns: list[str], most_bytes: int) -> int:
    groups = [file.metadata.row_group(number) for number in numbers]
    row_bytes = max((group.total_byte_size / group.num_rows for group in groups if group.num_rows), default=1)
    if (count := sum(group.num_rows for group in groups)) > _PROBE_ROWS:
        # Dictionary and run-length encoding make rows look far smaller than they are in memory, so measure a few.
        rows = max(1, min(_PROBE_ROWS, int(most_bytes / max(row_bytes, 1))))
        probe = next(file.iter_batches(rows, numbers, columns, use_threads=False))
        row_bytes = max(row_bytes, probe.nbytes / max(len(probe), 1))
    return max(1, min(count, int(most_bytes / max(row_bytes, 1))))


def _longest_value(values: pa.Array) -> int:
    """The most bytes of a value in the dictionaries that the array has at any depth."""
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return max(map(_longest_value, values.flatten()), default=0)
    return _longest_value(values.values) if hasattr(values, "values") else 0


def _leaves(metadata: pq.FileMetaData, columns: list[str]) -> dict[int, pq.ColumnSchema]:
    """By their index, the stored columns that make up `columns`, which may be nested or have dots in their names."""
    wanted = {*columns}
    return {
        index: leaf
        for index, leaf in enumerate(metadata.schema)
        if not wanted.isdisjoint(accumulate(leaf.path.split("."), "{}.{}".format))
    }


def _widest_row(path: Path, metadata: pq.FileMetaData, numbers: range, leaves: dict[int, pq.ColumnSchema]) -> float:
    """An estimate of the bytes in the widest row. A long value that repeats takes almost no room in the file."""
    texts = {index: leaf.path for index, leaf in leaves.items() if leaf.physical_type == "BYTE_ARRAY"}
    widest, options = 0.0, {"read_dictionary": list(texts.values()), "buffer_size": 1 << 20, "pre_buffer": False}
    with pq.ParquetFile(path, metadata=metadata, **options) as file:
        for number in numbers:
            if rows := (group := metadata.row_group(number)).num_rows:
                # A group's first row comes with all of its dictionaries. Arrow cannot make one of the delta encodings.
                names = [name for at, name in texts.items() if "DELTA" not in str(group.column(at).encodings)]
                first = next(file.iter_batches(1, [number], names, use_threads=False)).columns if names else []
                values = sum(group.column(index).num_values for index in leaves) / rows
                widest = max(widest, sum(map(_longest_value, first)) + 4 * values)
    return widest


def read_batches(
    file: pq.ParquetFile, path: Path, numbers: range, columns: list[str], most_bytes: int
) -> Iterator[pa.Table]:
    """Batches as large as the first rows suggest. Where later rows may be far wider, they are read in smaller steps."""
    rows = _batch_rows(file, numbers, columns, most_bytes)
    leaves, step = _leaves(file.metadata, columns), rows
    if rows > _PROBE_ROWS and any(
        "BYTE_ARRAY" in one.physical_type or one.max_repetition_level for one in leaves.values()
    ):
        widest = _widest_row(path, file.metadata, numbers, leaves)
        step = min(rows, _MOST_UNEVEN_ROWS)
        step = step if widest * step <= 4 * most_bytes else max(1, int(most_bytes / widest))
    held, size, count = [], 0, 0
    for batch in file.iter_batches(step, numbers, columns, use_threads=False):
        # With pandas' metadata, some columns would reach the transform as an index.
        held.append(batch.replace_schema_metadata())
        size, count = size + (batch.nbytes if step < rows else most_bytes), count + len(batch)
        if size >= most_bytes or count >= rows:
            yield pa.Table.from_batches(held).combine_chunks()
            held, size, count = [], 0, 0
    if held:
        yield pa.Table.from_batches(held).combine_chunks()
