"""Dividing a large Parquet file into stretches of row groups, so that Ray tasks can each download and read one."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayxla.data.readers.parquet import footer
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import sources

STRETCH_BYTES = 32 << 20
# In very old files, Arrow reads this many bytes past the end of a column, because their writer recorded too small a
# size.
_PADDING = 100


@dataclass(frozen=True)
class Stretch(SourceFile):
    """Consecutive row groups of a source file. `span` is the range of bytes that they occupy.

    A stretch has the same id as its file. It exists only within a job and is never stored.
    """

    row_groups: range = range(0)
    span: range = range(0)


def end_of(storage: Storage, file: SourceFile) -> Callable[[int], bytes]:
    """Return a function that reads the last n bytes of the file."""
    return partial(sources.storage_of(storage, file).read_end, file.uri, etag=file.etag)


def _span(group: pq.RowGroupMetaData) -> tuple[int, int]:
    chunks = [group.column(index) for index in range(group.num_columns)]
    starts = [min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset) for chunk in chunks]
    return min(starts), max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))


def of(storage: Storage, file: SourceFile) -> list[SourceFile]:
    """Divide a file into stretches. Small files stay whole, and so do uploads, whose checksum covers everything."""
    if file.size < 2 * STRETCH_BYTES or file.uploaded:
        return [file]
    try:
        metadata = pq.read_metadata(pa.BufferReader(footer(end_of(storage, file))))
        spans = [_span(metadata.row_group(number)) for number in range(metadata.num_row_groups)]
    except (ValueError, OSError):
        # The file is damaged. Reading it as a whole gives the proper error.
        return [file]
    own, first = {field.name: getattr(file, field.name) for field in fields(SourceFile)}, 0
    found: list[SourceFile] = []
    for end in range(1, len(spans) + 1):
        if end == len(spans) or spans[end][1] - spans[first][0] > STRETCH_BYTES:
            start, stop = min(span[0] for span in spans[first:end]), max(span[1] for span in spans[first:end])
            found.append(
                Stretch(**own, row_groups=range(first, end), span=range(start, min(file.size, stop + _PADDING)))
            )
            first = end
    return found if len(found) > 1 else [file]


def fetch(storage: Storage, file: SourceFile, path: Path) -> None:
    """Download a file. For a stretch, write a sparse file that has only the stretch's bytes and the footer."""
    if not isinstance(file, Stretch):
        sources.fetch(storage, file, path)
        return
    try:
        with path.open("wb") as copy:
            copy.seek(file.span.start)
            for start in file.span[::STRETCH_BYTES]:
                end = min(start + STRETCH_BYTES, file.span.stop)
                copy.write(storage.sources.read_range(file.uri, start, end, file.etag))
            tail = footer(end_of(storage, file))
            copy.seek(file.size - len(tail))
            copy.write(tail)
    except FileNotFoundError:
        raise sources.gone(file) from None
