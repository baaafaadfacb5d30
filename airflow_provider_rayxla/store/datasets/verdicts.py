"""What data checks remember: the files that they flagged, those that a person accepted, and what last passed."""

from collections.abc import Iterable

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.root import Store


class Verdicts:
    """Files go by `Profiled.key`, so a verdict holds for one version of a file, in any task that uses the store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def _uri(self, folder: str, key: str) -> str:
        return self.store.uri("checks", folder, f"{key}.json")

    def _keys(self, folder: str) -> set[str]:
        entries = self.store.storage.list(self.store.uri("checks", folder, ""))
        return {entry.uri.rpartition("/")[2].removesuffix(".json") for entry in entries}

    def flagged(self) -> set[str]:
        return self._keys("flagged")

    def accepted(self) -> set[str]:
        return self._keys("accepted")

    def flag(self, key: str, source: str, reasons: list[str]) -> None:
        self.store.write(self._uri("flagged", key), "verdict", {"source": source, "reasons": reasons})

    def accept(self, key: str, source: str) -> None:
        self.store.write(self._uri("accepted", key), "verdict", {"source": source})

    def open_ones(self) -> dict[str, tuple[str, list[str]]]:
        """The source and the reasons of each flagged file that nobody has accepted."""
        keys = sorted(self.flagged() - self.accepted())
        bodies = in_parallel(lambda key: self.store.read(self._uri("flagged", key), "verdict"), keys)
        return {key: (body["source"], body["reasons"]) for key, body in zip(keys, bodies, strict=True) if body}

    def _passed_uri(self, task: TaskRef) -> str:
        return self.store.uri("index", "checks", f"{digest([task.dag_id, task.task_id, task.map_index])}.json")

    def last_passed(self, task: TaskRef) -> str | None:
        """The index of the last dataset that this task let through."""
        return next(iter((self.store.read(self._passed_uri(task), "profile-list") or {}).get("indexes", [])), None)

    def note_passed(self, task: TaskRef, index_uri: str) -> None:
        self.store.write(self._passed_uri(task), "profile-list", {"indexes": [index_uri]})


def is_named(key: str, source: str, names: Iterable[str]) -> bool:
    """A person names a file by its id, its URI, or the end of its path."""
    return any(name in (key, source) or source.endswith(f"/{name}") for name in names)
