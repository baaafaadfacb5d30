"""Objects by URI, wherever they are."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_rayxla.protocol.access import Access, access_name, given_access
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.base import Backend, Entry
from airflow_provider_rayxla.store.backends.directory import DirectoryBackend

T = TypeVar("T")
R = TypeVar("R")

# By scheme, the module of the back end. Each is slow to import.
_MODULES = {"s3": "s3", "gs": "gcs"}


def is_remote(uri: str) -> bool:
    return uri.startswith(("s3://", "gs://"))


def check_uri(uri: str, what: str) -> str:
    """Return `uri` as that of a bucket or as an absolute path, or refuse it."""
    uri = uri.removeprefix("file://")
    if (is_remote(uri) and uri.split("/")[2]) or uri.startswith("/"):
        return uri
    raise ConfigurationError(
        f"{what} is {uri!r}, but must be s3://bucket/prefix, gs://bucket/prefix or an absolute path. "
        "For another object store, use s3:// and set its S3 endpoint in the AWS connection."
    )


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map` for requests to the store, whose time is mostly latency."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def backend_module(scheme: str) -> Any:
    try:
        return import_module(f"{__package__}.{_MODULES[scheme]}")
    except ImportError as error:
        if scheme != "gs":
            raise
        raise ConfigurationError(
            f"A gs:// URI needs the package google-cloud-storage, in Airflow and on the nodes: {error}. "
            "Install it, or airflow-provider-rayxla[gcs]."
        ) from None


class Storage:
    """A `Backend` for every kind of URI. Clients are made on first use, by default as a job's variables say."""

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
        """For the user's source files, which may have a connection of their own."""
        own = any(given_access(access_name(scheme, of_sources=True)) for scheme in _MODULES)
        return Storage(of_sources=True) if own else self

    def backend(self, uri: str) -> Backend:
        if not is_remote(uri := check_uri(uri, "The URI")):
            return DirectoryBackend()
        scheme = uri.partition(":")[0]
        with self._lock:
            if scheme not in self._backends:
                module, make = backend_module(scheme), self._makers[scheme]
                access = given_access(access_name(scheme, of_sources=self._of_sources)) or given_access(scheme)
                self._backends[scheme] = module.BACKEND(make() if make else module.client_for(access or Access()))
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
