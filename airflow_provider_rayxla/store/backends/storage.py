"""Reading and writing objects by URI, in S3, GCS or a directory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_rayxla.protocol.access import Access, access_name, given_access
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.base import Backend, Entry
from airflow_provider_rayxla.store.backends.directory import DirectoryBackend

T = TypeVar("T")
R = TypeVar("R")

_SCHEMES = ("s3", "gs")


def is_remote(uri: str) -> bool:
    return uri.startswith(("s3://", "gs://"))


def check_uri(uri: str, what: str) -> str:
    """Return `uri` without any `file://`. It must be in a bucket or be an absolute path."""
    uri = uri.removeprefix("file://")
    if (is_remote(uri) and uri.split("/")[2]) or uri.startswith("/"):
        return uri
    raise ConfigurationError(
        f"{what} is {uri!r}, but must be s3://bucket/prefix, gs://bucket/prefix or an absolute path. "
        "For another object store, use s3:// and set its S3 endpoint in the AWS connection."
    )


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map` in threads, for requests to the store, which mostly wait for the network."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


@contextmanager
def importing_gcs() -> Iterator[None]:
    """Wrap an import of the GCS back end, whose client library is optional, so that its absence is explained."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"A gs:// URI needs the package google-cloud-storage, in Airflow and on the nodes: {error}. "
            "Install it, or airflow-provider-rayxla[gcs]."
        ) from None


def _open_backend(scheme: str, make_client: Callable[[], Any] | None, access: Access) -> Backend:
    # The back ends are imported on first use, because their client libraries are slow to import.
    if scheme == "s3":
        from airflow_provider_rayxla.store.backends import s3

        return s3.S3Backend(make_client() if make_client else s3.client_for(access))
    with importing_gcs():
        from airflow_provider_rayxla.store.backends import gcs
    return gcs.GCSBackend(make_client() if make_client else gcs.client_for(access))


class Storage:
    """Passes each request to the `Backend` for its URI.

    A client is made on first use: by `make_s3` or `make_gcs`, or else from the job's environment variables.
    """

    def __init__(
        self,
        make_s3: Callable[[], Any] | None = None,
        make_gcs: Callable[[], Any] | None = None,
        *,
        of_sources: bool = False,
    ) -> None:
        self._makers, self._of_sources = {"s3": make_s3, "gs": make_gcs}, of_sources
        self._backends: dict[str, Backend] = {}
        self._lock = threading.Lock()

    @cached_property
    def sources(self) -> Storage:
        """The storage for the user's source files, which may have a connection of their own."""
        own = any(given_access(access_name(scheme, of_sources=True)) for scheme in _SCHEMES)
        return Storage(of_sources=True) if own else self

    def backend(self, uri: str) -> Backend:
        if not is_remote(uri := check_uri(uri, "The URI")):
            return DirectoryBackend()
        scheme = uri.partition(":")[0]
        with self._lock:
            if scheme not in self._backends:
                access = given_access(access_name(scheme, of_sources=self._of_sources)) or given_access(scheme)
                self._backends[scheme] = _open_backend(scheme, self._makers[scheme], access or Access())
            return self._backends[scheme]

    def read(self, uri: str) -> bytes:
        return self.backend(uri).read(uri)

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        return self.backend(uri).read_end(uri, count, etag)

    def read_range(self, uri: str, start: int, end: int, etag: str | None = None) -> bytes:
        return self.backend(uri).read_range(uri, start, end, etag)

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
