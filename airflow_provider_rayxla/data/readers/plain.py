"""Files without columns of their own: lines of text, and whole files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.readers.decoding import Text
from airflow_provider_rayxla.data.readers.source import Source
from airflow_provider_rayxla.data.refusals import Refusal

_LARGEST_VALUE = 2**31 - 2


def read_text(source: Source) -> Iterator[pa.Table]:
    for block in Text(source).blocks(source.options.get("skip_rows", 0)):
        lines = pc.split_pattern(pa.array([block.removesuffix(b"\n")], pa.string()), "\n").flatten()
        if not source.options.get("keep_blank_lines"):
            lines = lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))
        yield pa.table({"text": lines})


def read_bytes(source: Source) -> Iterator[pa.Table]:
    if source.path.stat().st_size > _LARGEST_VALUE:
        raise Refusal("format='bytes' puts a file in one value, which holds less than 2 GiB. Split the file.")
    yield pa.table({"path": [source.name], "bytes": pa.array([source.path.read_bytes()], pa.binary())})
