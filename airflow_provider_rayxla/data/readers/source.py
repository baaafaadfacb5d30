"""The file that a reader is given, with its options."""

import gzip
import io
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from airflow_provider_rayxla.data.refusals import Refusal
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.conditions import Condition

BLOCK_BYTES = 16 << 20
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class View:
    """Which rows and columns of a Parquet file to read. By default, all of them.

    `row_groups` limits the reading to a part of the file. The other fields are for a data file of a Delta or Iceberg
    table: `schema` is the table's schema, `constants` has the values (as text) of columns that the file lacks,
    `deleted` has the sorted numbers of deleted rows, and `condition` is a filter as in `protocol/conditions.py`.
    """

    row_groups: range | None = None
    schema: pa.Schema | None = None
    constants: Mapping[str, str | None] = field(default_factory=dict)
    deleted: NDArray[Any] | None = None
    condition: Condition | None = None


@dataclass
class Source:
    """One local file and how to read it. The fields are the arguments of `read_file`."""

    path: Path
    name: str
    options: Json
    text: Collection[str] = ()
    absent_ok: bool = False
    view: View = field(default_factory=View)
    block_bytes: int = field(default_factory=lambda: BLOCK_BYTES)
    _noted: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        """Log an assumption that was made about the file. It is logged once, however many blocks lead to it."""
        if text not in self._noted:
            self._noted.add(text)
            print(f"[rayxla] {self.name}: {text}", flush=True)

    def is_gzip(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == _GZIP

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        """Open the file, decompressing it if it is gzip."""
        with self.path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP):
                yield file
                return
            try:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise Refusal(f"the gzip data is truncated or damaged ({error}). Write the file again.") from None
