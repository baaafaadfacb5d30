"""One file being read, and how messages speak of it."""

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

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.conditions import Condition

BLOCK_BYTES = 16 << 20
_GZIP = b"\x1f\x8b"


def shown(value: str) -> str:
    """A value for a message: short, and on one line."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def setting(**options: object) -> str:
    return f"read_options={options}"


class Refusal(Exception):
    """Why a file is not read. `read_file` adds the file's name."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class View:
    """How much of a Parquet file counts: its `row_groups` but for the `deleted` rows, as a table's `schema` has them.

    `constants` has, as text, the values of columns that the file lacks. `condition` is as in `protocol/conditions.py`.
    """

    row_groups: range | None = None
    schema: pa.Schema | None = None
    constants: Mapping[str, str | None] = field(default_factory=dict)
    deleted: NDArray[Any] | None = None
    condition: Condition | None = None


@dataclass
class Source:
    path: Path
    name: str
    options: Json
    text: Collection[str] = ()
    absent_ok: bool = False
    view: View = field(default_factory=View)
    block_bytes: int = field(default_factory=lambda: BLOCK_BYTES)
    _noted: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        """Tell of an assumption, once however many blocks and passes lead to it."""
        if text not in self._noted:
            self._noted.add(text)
            print(f"[rayxla] {self.name}: {text}", flush=True)

    def is_gzip(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == _GZIP

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        """The content, unpacked if it is gzip."""
        with self.path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP):
                yield file
                return
            try:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise Refusal(f"the gzip data is truncated or damaged ({error}). Write the file again.") from None
