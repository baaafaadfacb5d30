"""How tasks and pruning avoid conflicts on a store that has no locks.

A task first marks the objects that it is about to use, and then looks for notices. Pruning first posts a notice of the
objects that it may delete, and then looks for marks. So at least one of them sees the other. If the task sees a notice,
it waits for the pruning to end.
"""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from airflow_provider_rayxla.protocol.errors import StoreError
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage

MARKS, NOTICES = "used", "pruning"
_RENEW_SECONDS = 60
# A pruning that cannot renew its notice stops after the first time. Tasks ignore a notice only after the second, much
# longer one.
_LAPSE_SECONDS, _EXPIRY_SECONDS = 300, 900
_POLL_SECONDS = 2.0


def unit_of(path: str) -> str:
    """The unit in which a store-relative path is kept or pruned: a whole run, job or upload, or else the one object."""
    parts = path.rstrip("/").split("/")
    return "/".join(parts[:2] if parts[0] in ("runs", "jobs", "uploads") else parts)


class Usage:
    """Marks and notices in one store. `prefix` is the store's root with a slash, and URIs outside it are ignored."""

    def __init__(self, storage: Storage, prefix: str) -> None:
        self.storage, self.prefix = storage, prefix
        self._units_by_notice: dict[str, set[str]] = {}

    def _units(self, uris: Iterable[str]) -> set[str]:
        return {unit_of(uri.removeprefix(self.prefix)) for uri in uris if uri.startswith(self.prefix)}

    def mark(self, uri: str) -> None:
        for unit in self._units([uri]):
            self.storage.write(f"{self.prefix}{MARKS}/{unit}", b"")
            self.await_pruning([uri])

    def await_pruning(self, uris: Iterable[str]) -> None:
        """Wait until no pruning may delete these objects. Those that still exist afterwards are safe to use.

        Call this after marking them, or after writing a manifest that names them.
        """
        units, said = self._units(uris), False
        while any(units & self._units_in_notice(notice) for notice in self._notices() if not self._has_expired(notice)):
            if not said:
                logging.getLogger(__name__).warning("[rayxla] Waiting for a pruning of %s to end.", self.prefix)
            said = True
            time.sleep(_POLL_SECONDS)

    def _notices(self) -> list[Entry]:
        return [entry for entry in self.storage.list(f"{self.prefix}{NOTICES}/") if entry.uri.endswith(".notice")]

    def _has_expired(self, notice: Entry) -> bool:
        return notice.modified < time.time() - _EXPIRY_SECONDS

    def _units_in_notice(self, notice: Entry) -> set[str]:
        with suppress(FileNotFoundError):
            if notice.uri not in self._units_by_notice:
                self._units_by_notice[notice.uri] = set(json.loads(self.storage.read(notice.uri)))
        return self._units_by_notice.get(notice.uri, set())

    @contextmanager
    def announcing(self, uris: Iterable[str]) -> Iterator[Callable[[], None]]:
        """Post a notice that `uris` may be deleted, and keep renewing it.

        Yields a function to call before each delete. It raises if the notice is so old that tasks may soon ignore it.
        """
        uri, data = f"{self.prefix}{NOTICES}/{secrets.token_hex(8)}.notice", json.dumps([*self._units(uris)]).encode()
        renewed, done = time.monotonic(), threading.Event()

        def check() -> None:
            if time.monotonic() - renewed > _LAPSE_SECONDS:
                raise StoreError(f"The pruning could not renew {uri}, and stopped so as not to harm running tasks.")

        def renew() -> None:
            nonlocal renewed
            while not done.wait(_RENEW_SECONDS):
                with suppress(StoreError):
                    now = time.monotonic()
                    check()
                    self.storage.write(uri, data)
                    check()
                    renewed = now

        # Delete before writing. A connection that has no right to delete then fails here, instead of leaving a notice
        # behind.
        self.storage.delete([uri, *(notice.uri for notice in self._notices() if self._has_expired(notice))])
        self.storage.write(uri, data)
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield check
        finally:
            done.set()
            renewing.join()
            self.storage.delete([uri])
