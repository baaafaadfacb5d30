"""How tasks and a pruning keep out of each other's way, on a store that has no locks.

A task marks what it is about to use, and then looks for notices. A pruning posts a notice of what it may delete, and
then looks for marks. So at least one of them sees the other. If it is the task, it waits for the pruning to end.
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
# A pruning that could not renew its notice stops well before tasks take it for dead.
_LAPSE_SECONDS, _DEAD_SECONDS = 300, 900
_POLL_SECONDS = 2.0


def unit_of(path: str) -> str:
    """What a store-relative path is kept or pruned with: a run, a job or an upload as a whole, else the object."""
    parts = path.rstrip("/").split("/")
    return "/".join(parts[:2] if parts[0] in ("runs", "jobs", "uploads") else parts)


class Usage:
    """`prefix` is the store's root and a slash. URIs outside it are passed over."""

    def __init__(self, storage: Storage, prefix: str) -> None:
        self.storage, self.prefix = storage, prefix
        self._doomed_by: dict[str, set[str]] = {}

    def _units(self, uris: Iterable[str]) -> set[str]:
        return {unit_of(uri.removeprefix(self.prefix)) for uri in uris if uri.startswith(self.prefix)}

    def mark(self, uri: str) -> None:
        for unit in self._units([uri]):
            self.storage.write(f"{self.prefix}{MARKS}/{unit}", b"")
            self.await_pruning([uri])

    def await_pruning(self, uris: Iterable[str]) -> None:
        """After a mark on them, or a new manifest that names them. What is still there afterwards will stay."""
        units, said = self._units(uris), False
        while any(units & self._doomed(notice) for notice in self._notices() if not self._is_dead(notice)):
            if not said:
                logging.getLogger(__name__).warning("[rayxla] Waiting for a pruning of %s to end.", self.prefix)
            said = True
            time.sleep(_POLL_SECONDS)

    def _notices(self) -> list[Entry]:
        return [entry for entry in self.storage.list(f"{self.prefix}{NOTICES}/") if entry.uri.endswith(".notice")]

    def _is_dead(self, notice: Entry) -> bool:
        return notice.modified < time.time() - _DEAD_SECONDS

    def _doomed(self, notice: Entry) -> set[str]:
        with suppress(FileNotFoundError):
            if notice.uri not in self._doomed_by:
                self._doomed_by[notice.uri] = set(json.loads(self.storage.read(notice.uri)))
        return self._doomed_by.get(notice.uri, set())

    @contextmanager
    def announcing(self, uris: Iterable[str]) -> Iterator[Callable[[], None]]:
        """Gives a function to call before each delete, which raises once tasks may no longer heed the notice."""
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

        # First, so that no notice is left by a connection that may not delete.
        self.storage.delete([uri, *(notice.uri for notice in self._notices() if self._is_dead(notice))])
        self.storage.write(uri, data)
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield check
        finally:
            done.set()
            renewing.join()
            self.storage.delete([uri])
