"""Objects by URI, wherever they are."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.base import Backend, Entry
from airflow_provider_rayxla.store.backends.directory import DirectoryBackend

T = TypeVar("T")
R = TypeVar("R")


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def check_uri(uri: str, what: str) -> str:
    """Return `uri` as an S3 URI or an absolute path, or refuse it."""
    uri = uri.removeprefix("file://")
    if (is_s3(uri) and uri.removeprefix("s3://").partition("/")[0]) or uri.startswith("/"):
        return uri
    raise ConfigurationError(
        f"{what} is {uri!r}, but must be s3://bucket/prefix or an absolute path. "
        "For another object store, use s3:// and set its S3 endpoint in the AWS connection."
    )


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map` for requests to the store, whose time is mostly latency."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


class Storage:
    """A `Backend` for S3 URIs and absolute paths alike. The S3 client is made on first use."""

    def __init__(self, make_client: Callable[[], Any] | None = None) -> None:
        self._make_client = make_client
        self._s3: Backend | None = None
        self._lock = threading.Lock()

    def backend(self, uri: str) -> Backend:
        if not is_s3(check_uri(uri, "The URI")):
            return DirectoryBackend()
        with self._lock:
            if self._s3 is None:
                from airflow_provider_rayxla.store.backends import s3  # boto3 is slow to import

                self._s3 = s3.S3Backend((self._make_client or s3.ambient_client)())
            return self._s3

    def read(self, uri: str) -> bytes:
        return self.backend(uri).read(uri)

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        return self.backend(uri).read_end(uri, count, etag)

    def write(self, uri: str, data: bytes) -> None:
        self.backend(uri).write(uri, data)

    def create(self, uri: str, data: bytes) -> bool:
        return self.backend(uri).create(uri, data)

    def stat(self, uri: str) -> Entry | None:
        return self.backend(uri).stat(uri)

    def list(self, prefix: str) -> Iterator[Entry]:
        return self.backend(prefix).list(prefix)

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        self.backend(uri).download(uri, path, etag)

    def upload(self, path: Path, uri: str) -> None:
        self.backend(uri).upload(path, uri)

    def delete(self, uris: Sequence[str]) -> None:
        if uris:
            self.backend(uris[0]).delete(uris)
