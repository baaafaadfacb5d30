"""Objects in a directory that Airflow and the cluster both mount."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_provider_rayxla.protocol.errors import SourceError, StoreAccessError, StoreError
from airflow_provider_rayxla.store.backends.base import Entry

PARTIAL_SUFFIX = ".rayxla-partial"


@contextmanager
def _draft(uri: str) -> Iterator[Path]:
    """Yield a temporary path beside the object, to be renamed into place once the file is complete."""
    draft = Path(uri).with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise StoreAccessError(f"Cannot write {uri}: {error.strerror}. Check the path and its permissions.") from None
    except OSError as error:
        raise StoreError(f"Cannot write {uri}: {error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _raise_unless_missing(error: OSError) -> None:
    """Raise unless the error means that the file is missing.

    Treating an unreadable file as missing would silently drop rows, or a job's result.
    """
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        kind = StoreAccessError if isinstance(error, PermissionError) else StoreError
        raise kind(f"Cannot read {error.filename}: {error.strerror}") from None


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class DirectoryBackend:
    server = None

    def read(self, uri: str) -> bytes:
        try:
            return Path(uri).read_bytes()
        except OSError as error:
            _raise_unless_missing(error)
            raise FileNotFoundError(uri) from None

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        with Path(uri).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
            data = file.read()
        self._check_version(uri, etag)
        return data

    def read_range(self, uri: str, start: int, end: int, etag: str | None = None) -> bytes:
        with Path(uri).open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        self._check_version(uri, etag)
        return data

    def write(self, uri: str, data: bytes) -> None:
        with _draft(uri) as draft:
            draft.write_bytes(data)
            _flush(draft)
            draft.replace(uri)

    def create(self, uri: str, data: bytes) -> bool:
        with _draft(uri) as draft:
            draft.write_bytes(data)
            _flush(draft)
            with suppress(FileExistsError):
                os.link(draft, uri)
        return self.read(uri) == data

    def stat(self, uri: str) -> Entry | None:
        path = Path(uri)
        try:
            status = path.stat()
        except OSError as error:
            _raise_unless_missing(error)
            return None
        if path.is_dir():
            return None
        return Entry(uri, status.st_size, f"{status.st_mtime_ns}-{status.st_size}", status.st_mtime)

    def list(self, prefix: str) -> Iterator[Entry]:
        for folder, folders, names in os.walk(
            prefix.rpartition("/")[0] or "/", onerror=_raise_unless_missing, followlinks=True
        ):
            base = folder.rstrip("/")
            folders[:] = sorted(name for name in folders if f"{base}/{name}".startswith(prefix))
            for name in sorted(names):
                uri = f"{base}/{name}"
                if uri.startswith(prefix) and not name.endswith(PARTIAL_SUFFIX) and (entry := self.stat(uri)):
                    yield entry

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        shutil.copyfile(uri, path)
        self._check_version(uri, etag)

    def _check_version(self, uri: str, etag: str | None) -> None:
        if etag is not None and ((entry := self.stat(uri)) is None or entry.etag != etag):
            raise SourceError(f"{uri} changed after it was listed. Run the task again.")

    def upload(self, path: Path, uri: str) -> None:
        with _draft(uri) as draft:
            shutil.copyfile(path, draft)
            _flush(draft)
            draft.replace(uri)

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            Path(uri).unlink(missing_ok=True)

    def unfinished(self, prefix: str) -> Iterator[Entry]:
        yield from filter(None, (self.stat(str(path)) for path in Path(prefix).rglob(f".*{PARTIAL_SUFFIX}")))

    def abort(self, upload: Entry) -> None:
        self.delete([upload.uri])
