"""One file being read, and how messages speak of it."""

import gzip
import io
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_rayxla.protocol.codec import Json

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


@dataclass
class Source:
    path: Path
    name: str
    options: Json
    text: Collection[str] = ()
    absent_ok: bool = False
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
