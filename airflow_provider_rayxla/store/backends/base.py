"""What S3, GCS and a directory have in common: named objects that appear whole or not at all."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Entry:
    """An object as it was listed. `modified` is in epoch seconds, on the store's own clock."""

    uri: str
    size: int
    etag: str
    modified: float


class Backend(Protocol):
    """Objects by URI. Reading a missing one raises `FileNotFoundError`; other failures raise `StoreError`."""

    @property
    def server(self) -> str | None:
        """The endpoint of the server, or None for a directory."""

    def read(self, uri: str) -> bytes: ...

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        """The last `count` bytes, or all of a shorter object. `etag` is as for `download`."""

    def read_range(self, uri: str, start: int, end: int, etag: str | None = None) -> bytes:
        """The bytes from `start` up to but excluding `end`, both within the object. `etag` is as for `download`."""

    def write(self, uri: str, data: bytes) -> None: ...

    def create(self, uri: str, data: bytes) -> bool:
        """Write unless the object exists, atomically. True if the object now holds `data`."""

    def stat(self, uri: str) -> Entry | None: ...

    def list(self, prefix: str) -> Iterator[Entry]:
        """Every object whose URI starts with `prefix`, at any depth."""

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        """Copy to a local file. With `etag`, raise `SourceError` unless exactly that version was read."""

    def upload(self, path: Path, uri: str) -> None: ...

    def delete(self, uris: Sequence[str]) -> None: ...

    def unfinished(self, prefix: str) -> Iterator[Entry]:
        """Uploads that were begun and never completed. No listing shows them, but they take up space."""

    def abort(self, upload: Entry) -> None: ...


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_bytes(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
