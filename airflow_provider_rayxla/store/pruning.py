"""Removing what has not been used for a while, and nothing that is still needed or that this package did not write."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.checkpoints import METADATA_SUFFIX, shard_uri
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.store.usage import MARKS, unit_of

_HASH = "[0-9a-f]{32}"
_STEP = r"runs/[^/]+/checkpoints/\d{4,}-\d{6,}-step-\d+"
_CHECKPOINT = rf"{_STEP}\.(ckpt|sharded)"
# Manifests and pointers make data visible, so they go first. By pattern, the kind of document, if it is ever read.
_MANIFESTS = {
    rf"index/(datasets|states)/{_HASH}\.json": "pointer",
    rf"index/runs/{_HASH}\.json": "finished",
    rf"index/tasks/{_HASH}\.json": None,
    rf"datasets/{_HASH}\.json": "dataset",
    rf"cache/{_HASH}/parts/{_HASH}\.json": "part",
    rf"cache/{_HASH}/widened/{_HASH}\.json": "shard",
    rf"{_CHECKPOINT}\.json": "checkpoint",
    r"jobs/[^/]+/spec\.json": "spec",
    r"jobs/[^/]+/progress\.json": "progress",
    r"jobs/[^/]+/(lease|stop|result|error)\.json": None,
}
_DATA = re.compile(
    rf"cache/{_HASH}/shards/{_HASH}\.parquet|states/{_HASH}\.state|code/{_HASH}\.zip|uploads/{_HASH}(\.npy|/.+)"
    rf"|{_CHECKPOINT}|runs/[^/]+/((attempts|history|pins)/[\w.-]+\.json|curves\.json|artifacts/.+)"
    rf"|{_STEP}\.shards/\d+-\w+\.bin"
    r"|jobs/[^/]+/(staged/\d+\.parquet|probe-[0-9a-f]{8})"
)
_PATTERNS = [(re.compile(pattern), kind) for pattern, kind in _MANIFESTS.items()]
_FOLDERS = ("index", "datasets", "cache", "states", "code", "uploads", "runs", "jobs")
# What a model needs in order to load and predict. Only a script, which is run again, needs its dataset too.
_MODEL_NEEDS = ("code_uri", "object_args", "state_uri", "recipe")
# A job writes at least every minute, and Ray installs its environment for at most about this long before that.
_ALIVE_SECONDS = 1800


@dataclass(frozen=True)
class Doomed:
    manifests: list[Entry]
    data: list[Entry]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class _Survey:
    """One look at the store. Paths are relative to its root, and a unit is kept or removed as a whole."""

    def __init__(self, store: Store, cutoff: float, documents: dict[tuple[str, str], Any]) -> None:
        self.store, self.cutoff, self._documents = store, cutoff, documents
        self.entries: dict[str, Entry] = {}
        self.kinds: dict[str, str | None] = {}
        self.members: dict[str, list[str]] = {}
        for entry in (
            e for listed in in_parallel(lambda f: list(store.storage.list(store.uri(f, ""))), _FOLDERS) for e in listed
        ):
            path = self._relative(entry.uri)
            kinds = [kind for pattern, kind in _PATTERNS if pattern.fullmatch(path)]
            if kinds or _DATA.fullmatch(path):
                self.entries[path] = entry
                self.members.setdefault(unit_of(path), []).append(path)
                self.kinds.update(dict.fromkeys([path] if kinds else [], kinds[0] if kinds else None))
        # Listed after the objects, so that nothing which was used before they were seen is missed.
        self.marks = {
            self._relative(e.uri).removeprefix(f"{MARKS}/"): e for e in store.storage.list(store.uri(MARKS, ""))
        }
        self.kept: set[str] = set()

    def _relative(self, uri: str) -> str:
        return uri.removeprefix(self.store.uri(""))

    def read(self, path: str) -> Any:
        key = path, self.entries[path].etag
        if key not in self._documents:
            self._documents[key] = read_entry(self.store, self.store.uri(path), self.kinds[path] or "") or {}
        return self._documents[key]

    def paths_in(self, value: Any) -> list[str]:
        return [self._relative(text) for text in _strings(value) if text.startswith(self.store.uri(""))]

    def keep(self, paths: Iterable[str]) -> None:
        """Keep these objects and all that they need."""
        waiting = [path for path in paths if path in self.entries]
        while waiting := [path for path in set(waiting) if path not in self.kept]:
            self.kept.update(waiting)
            waiting = [need for needs in in_parallel(self._needs, waiting) for need in needs if need in self.entries]

    def _needs(self, path: str) -> list[str]:
        kind = self.kinds.get(path)
        if kind == "checkpoint":
            needs = [*_MODEL_NEEDS, *(["dataset_uri"] if self.read(path).get("script") else [])]
            shards = [shard_uri(path.removesuffix(METADATA_SUFFIX), name) for name in self.read(path).get("shards", ())]
            return [*shards, *self._units([self.read(path).get(key) for key in needs])]
        return self._units(self.read(path)) if kind in ("dataset", "part", "shard") else []

    def _units(self, value: Any) -> list[str]:
        return [member for path in self.paths_in(value) for member in self.members.get(unit_of(path), [])]

    def keep_recent(self) -> None:
        for unit, members in self.members.items():
            times = [self.entries[path].modified for path in members]
            if max([*times, self.marks[unit].modified] if unit in self.marks else times) >= self.cutoff:
                self.keep(members) if any(map(self.kinds.get, members)) else self.kept.update(members)

    def keep_aliased(self) -> None:
        uris = [entry.checkpoint_uri for alias in Alias.all(self.store) for entry in alias.history()]
        # A pin also speaks for an alias in another store.
        pins = [path for path in self.entries if re.fullmatch(r"runs/[^/]+/pins/.+", path)]
        pinned = [pin.replace("/pins/", "/checkpoints/").removesuffix(".json") for pin in pins]
        self.keep([*pins, *(path + end for path in (*self.paths_in(uris), *pinned) for end in ("", METADATA_SUFFIX))])

    def keep_running(self) -> None:
        for unit, members in self.members.items():
            if not unit.startswith("jobs/") or {f"{unit}/result.json", f"{unit}/error.json"} & set(members):
                continue
            if max(self.entries[path].modified for path in members) > time.time() - _ALIVE_SECONDS:
                said = [self.read(path) for path in members if self.kinds.get(path)]
                folders = tuple(f"{path}/" for path in self.paths_in(said) if re.fullmatch(f"cache/{_HASH}", path))
                self.keep([*members, *self._units(said), *(path for path in self.entries if path.startswith(folders))])

    def keep_what_serves_the_kept(self) -> None:
        """Parts let tomorrow's run reuse a kept dataset's shards, and pointers let it find them."""

        def of_kind(*kinds: str) -> list[str]:
            paths = [path for path, kind in self.kinds.items() if kind in kinds and path not in self.kept]
            in_parallel(self.read, paths)
            return paths

        for path in of_kind("shard"):
            if set(self.paths_in(self.read(path).get("uri"))) & self.kept:
                self.keep([path])
        self.keep([path for path in of_kind("part") if set(self.paths_in(self.read(path))) & self.kept])
        for path in of_kind("pointer", "finished"):
            targets = self.paths_in([self.read(path).get(key) for key in ("uri", "checkpoint_uri")])
            if targets and set(targets) <= self.kept:
                self.kept.add(path)

    def doomed(self) -> Doomed:
        self.keep_recent()
        self.keep_aliased()
        self.keep_running()
        self.keep_what_serves_the_kept()
        going = [path for path in sorted(self.entries) if path not in self.kept]
        alive = {unit_of(path) for path in self.kept}
        marks = [
            mark
            for unit, mark in self.marks.items()
            if unit not in alive and mark.modified < self.cutoff and not mark.size
        ]
        return Doomed(
            [self.entries[path] for path in going if path in self.kinds],
            [*(self.entries[path] for path in going if path not in self.kinds), *marks],
        )


def _delete_unless_used(store: Store, entries: list[Entry], cutoff: float) -> list[Entry]:
    def delete(entry: Entry) -> bool:
        # The last look, an instant before the delete: was it marked or written again since the survey?
        unit = unit_of(entry.uri.removeprefix(store.uri("")))
        latest = (store.storage.stat(uri) for uri in (store.uri(MARKS, unit), entry.uri))
        if any(found and found.modified >= cutoff for found in latest):
            return False
        store.storage.delete([entry.uri])
        return True

    return [entry for entry, deleted in zip(entries, in_parallel(delete, entries), strict=True) if deleted]


def prune(store: Store, older_than: float, *, list_only: bool = False) -> list[Entry]:
    """Remove what has not been used for `older_than` seconds, and return it."""
    cutoff = time.time() - older_than
    documents: dict[tuple[str, str], Any] = {}
    first = _Survey(store, cutoff, documents).doomed()
    backend, prefix = store.storage.backend(store.root), store.uri("")
    abandoned = [
        upload
        for upload in backend.unfinished(prefix)
        if upload.modified < min(cutoff, time.time() - _ALIVE_SECONDS)
        and _is_our_upload(upload.uri.removeprefix(prefix))
    ]
    if list_only:
        return [*first.manifests, *first.data, *abandoned]
    deleted = _delete_unless_used(store, first.manifests, cutoff)
    # Surveyed again: a manifest that was spared or published meanwhile keeps its data.
    deleted += _delete_unless_used(
        store,
        sorted(set(first.data) & set(_Survey(store, cutoff, documents).doomed().data), key=lambda e: e.uri),
        cutoff,
    )
    for upload in abandoned:
        backend.abort(upload)
    return [*deleted, *abandoned]


def _is_our_upload(path: str) -> bool:
    return bool(_DATA.fullmatch(path)) or path.endswith((".rayxla-partial", "/predictions.parquet"))
