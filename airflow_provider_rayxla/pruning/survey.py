"""Deciding what pruning may delete, from one listing of the store.

This is mark and sweep. Promoted models, recently used objects and running jobs are kept, along with everything that
their documents refer to. Any other object may be deleted if its path matches a pattern that this package writes.
"""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.checkpoints.checkpoint import METADATA_SUFFIX, shard_uri
from airflow_provider_rayxla.checkpoints.pins import CHECKPOINT_STEM, Pin, model_needs, run_pin_uri, strings_in
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.folder_index import INDEX
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.store.usage import MARKS, unit_of

_HASH = "[0-9a-f]{32}"
_CHECKPOINT = rf"{CHECKPOINT_STEM}\.(ckpt|sharded)"
# The paths of JSON documents, each with its kind, or None if pruning never reads it. They are deleted in this order and
# before all data files, so that an interrupted pruning leaves no document that refers to something deleted.
_MANIFESTS = {
    rf"index/(datasets|makers|states)/{_HASH}\.json": "pointer",
    rf"index/runs/{_HASH}\.json": "finished",
    rf"index/tasks/{_HASH}\.json": None,
    rf"index/outlines/{_HASH}\.json": "outlines",
    rf"index/(checks|predictions)/{_HASH}\.json": "profile-list",
    rf"index/profiles/{_HASH}\.json": "added-profiles",
    r"jobs/[^/]+/(lease|stop|result|error)\.json": None,
    r"jobs/[^/]+/spec\.json": "spec",
    r"jobs/[^/]+/progress\.json": "progress",
    rf"pins/{_HASH}\.json|runs/[^/]+/pins/[\w.-]+\.json": "pin",
    rf"{_CHECKPOINT}\.json": "checkpoint",
    r"runs/[^/]+/predictors/[\w-]+\.(ckpt|sharded)\.json": "predictor",
    rf"datasets/{_HASH}\.json": "dataset",
    rf"uploads/{_HASH}/profiles\.json": "profile-index",
    rf"cache/{_HASH}/parts/{_HASH}\.json": "part",
    rf"cache/{_HASH}/widened/{_HASH}\.json": "shard",
}
# The paths of all other files that this package writes. Pruning does not read them.
DATA = re.compile(
    rf"cache/{_HASH}/(shards/{_HASH}\.parquet|(parts|widened)/{INDEX})|states/{_HASH}\.state|code/{_HASH}\.zip"
    rf"|uploads/{_HASH}(\.npy|/.+)|{_CHECKPOINT}|{CHECKPOINT_STEM}\.shards/\d+-\w+\.bin"
    r"|runs/[^/]+/((attempts|history|predictors)/[\w.-]+\.json|curves\.json|(artifacts|mlflow)/.+)"
    r"|jobs/[^/]+/(staged/\d+\.parquet|probe-[0-9a-f]{8})"
    rf"|index/joined/{_HASH}\.arrow|cache/{_HASH}/profiles/{_HASH}\.json"
)
_PATTERNS = [(re.compile(pattern), kind) for pattern, kind in _MANIFESTS.items()]
_FOLDERS = ("index", "datasets", "cache", "states", "code", "uploads", "runs", "jobs", "pins")
# A job counts as running if it wrote to the store within this time. A running job writes every minute, but before it
# starts, Ray may take about this long to install its environment.
ALIVE_SECONDS = 1800


@dataclass(frozen=True)
class Deletions:
    """`stages` lists what to delete, one stage after another. `kept` has the paths that are still needed."""

    stages: list[list[Entry]]
    kept: set[str]


class Survey:
    """The objects of a store at one moment. Whatever was last used before `cutoff` is a candidate for deletion.

    Paths are relative to the store's root. `members` groups them into the units whose use is tracked together, such as
    a run or a job, and `marks` has the marker files that say when a unit was last used.

    To save memory, no document is held after it has been read. To save time, the paths that an earlier survey has
    `kept` are not read again.
    """

    def __init__(self, store: Store, cutoff: float, kept: Iterable[str] = ()) -> None:
        self.store, self.cutoff, self.kept = store, cutoff, set(kept)
        self.entries: dict[str, Entry] = {}
        self.kinds: dict[str, str | None] = {}
        self.members: dict[str, list[str]] = {}
        for listed in in_parallel(lambda folder: list(store.storage.list(store.uri(folder, ""))), _FOLDERS):
            for entry in listed:
                path = self._relative(entry.uri)
                kinds = [kind for pattern, kind in _PATTERNS if pattern.fullmatch(path)]
                if kinds or DATA.fullmatch(path):
                    self.entries[path] = entry
                    self.members.setdefault(unit_of(path), []).append(path)
                if kinds:
                    self.kinds[path] = kinds[0]
        marks = store.storage.list(store.uri(MARKS, ""))
        self.marks = {self._relative(mark.uri).removeprefix(f"{MARKS}/"): mark for mark in marks}

    def _relative(self, uri: str) -> str:
        return uri.removeprefix(self.store.uri(""))

    def _read(self, path: str) -> Any:
        return read_entry(self.store, self.store.uri(path), self.kinds[path] or "") or {}

    def _paths_in(self, value: Any) -> set[str]:
        return {self._relative(text) for text in strings_in(value) if text.startswith(self.store.uri(""))}

    def _referenced_paths(self, value: Any) -> set[str]:
        """Return all paths of every unit that a URI anywhere in `value` points into."""
        return {member for unit in set(map(unit_of, self._paths_in(value))) for member in self.members.get(unit, [])}

    def _undecided(self, *kinds: str) -> list[str]:
        """Return the documents of these kinds that are not kept so far."""
        return [path for path, kind in self.kinds.items() if kind in kinds and path not in self.kept]

    def _keep(self, paths: Iterable[str]) -> None:
        """Keep these objects, and everything that they need, directly or indirectly."""
        waiting = set(paths)
        while new := [path for path in waiting if path in self.entries and path not in self.kept]:
            self.kept.update(new)
            waiting.clear()
            kinds = ("checkpoint", "predictor", "part", "shard", "outlines", "profile-list", "added-profiles")
            small = [path for path in new if self.kinds.get(path) in kinds]
            in_parallel(lambda path: waiting.update(self._needs(path)), small)
            # A dataset's manifest lists all its source files and can be large, so these are read one at a time.
            for path in (path for path in new if self.kinds.get(path) in ("dataset", "profile-index")):
                waiting.update(self._needs(path))

    def _needs(self, path: str) -> set[str]:
        document = self._read(path)
        if self.kinds[path] != "checkpoint":
            return self._referenced_paths(document)
        file = path.removesuffix(METADATA_SUFFIX)
        shards = (shard_uri(file, name) for name in document.get("shards", ()))
        # A library may keep its encoders and scalers in files beside the weights.
        run = unit_of(path)
        artifacts = (member for member in self.members[run] if member.startswith(f"{run}/artifacts/"))
        beside = (name(file) for name in (run_pin_uri, predictors.record_uri, predictors.proof_uri))
        return {file, *beside, *shards, *artifacts, *self._referenced_paths(model_needs(document))}

    def _keep_models(self, uris: Any) -> None:
        """Keep these URIs and what they need. For a checkpoint, that is not the rest of its run, but its artifacts."""
        paths = self._paths_in(uris)
        self._keep(path + end for path in paths if path.startswith("runs/") for end in ("", METADATA_SUFFIX))
        self._keep(self._referenced_paths([self.store.uri(path) for path in paths if not path.startswith("runs/")]))

    def _keep_recent(self) -> None:
        def used_at(unit: str) -> float:
            mark = [self.marks[unit]] if unit in self.marks else []
            return max(entry.modified for entry in (*map(self.entries.__getitem__, self.members[unit]), *mark))

        self._keep(path for unit, members in self.members.items() if used_at(unit) >= self.cutoff for path in members)

    def _keep_promoted(self) -> None:
        """Keep every version of this store's aliases, and whatever a pin protects for an alias in another store."""
        for alias in Alias.all(self.store):
            history = alias.history()
            self._keep_models([[v.checkpoint_uri, v.report_uri, v.comparisons_uri, v.snapshot_uri] for v in history])

        def held_by(path: str) -> list[str]:
            body = self._read(path)
            if path.startswith("runs/"):
                # A pin of format 1 is empty. It does not say which alias it is for, and that alias may be in another
                # store, so its checkpoint is always kept.
                checkpoint = path.replace("/pins/", "/checkpoints/").removesuffix(".json")
                return [] if body else [self.store.uri(checkpoint)]
            pin = from_json(Pin, body) if body else None
            return [self.store.uri(path), *pin.needs] if pin and not pin.is_void(self.store.storage) else []

        self._keep_models(in_parallel(held_by, self._undecided("pin")))

    def _keep_running(self) -> None:
        """Keep the files of running jobs, what those refer to, and the cache folders that the jobs are writing to."""
        for unit, members in self.members.items():
            if not unit.startswith("jobs/") or {f"{unit}/result.json", f"{unit}/error.json"} & set(members):
                continue
            if max(self.entries[path].modified for path in members) > time.time() - ALIVE_SECONDS:
                documents = [self._read(path) for path in members if self.kinds.get(path)]
                folders = tuple(
                    f"{path}/" for path in self._paths_in(documents) if re.fullmatch(f"cache/{_HASH}", path)
                )
                self._keep(
                    [
                        *members,
                        *self._referenced_paths(documents),
                        *(path for path in self.entries if path.startswith(folders)),
                    ]
                )

    def _keep_cache_entries(self) -> None:
        """Keep the parts and pointers of what is kept, so that later tasks can still find and reuse it."""

        def refers_to_kept(path: str) -> bool:
            document = self._read(path)
            if self.kinds[path] == "part":
                return not self.kept.isdisjoint(self._paths_in(document.get("shards")))
            targets = self._paths_in([document.get(key) for key in ("uri", "checkpoint_uri")])
            return bool(targets) and targets <= self.kept

        for kinds in (["shard"], ["part"], ["pointer", "finished", "added-profiles"]):
            paths = self._undecided(*kinds)
            self._keep([path for path, wanted in zip(paths, in_parallel(refers_to_kept, paths), strict=True) if wanted])

    def _records_of_refreshes(self) -> set[str]:
        """Return the part documents that must stay because they record a refresh.

        The only evidence that a part is outdated is a newer part with a later `refreshed_at` for the same file. If that
        were deleted first, the cache would reuse the outdated rows. So its document stays, without its shards, for as
        long as an outdated part exists.
        """
        latest: dict[tuple[str, str], tuple[float, str]] = {}

        def stamps(path: str) -> dict[tuple[str, str], float]:
            folder, files = path.rpartition("/")[0], self._read(path).get("files", ())
            return {(folder, file["id"]): file.get("refreshed_at", 0) for file in files}

        def refreshed(path: str) -> list[tuple[tuple[str, str], tuple[float, str]]]:
            return [(key, (at, path)) for key, at in stamps(path).items() if at]

        for key, found in (pair for pairs in in_parallel(refreshed, self._undecided("part")) for pair in pairs):
            latest[key] = max(found, latest.get(key, found))
        folders = tuple({folder for folder, _ in latest})

        def outdating(path: str) -> set[str]:
            return {latest[key][1] for key, at in stamps(path).items() if key in latest and at < latest[key][0]}

        parts = [path for path, kind in self.kinds.items() if kind == "part" and path.startswith(folders)]
        return set[str]().union(*in_parallel(outdating, parts))

    def deletions(self) -> Deletions:
        """Mark everything that must be kept, and return the rest in the order in which to delete it."""
        # This must come first. A recent pin would otherwise be kept without being read, and what it protects would be
        # missed.
        self._keep_promoted()
        self._keep_recent()
        self._keep_running()
        self._keep_cache_entries()
        staying = self.kept | self._records_of_refreshes()
        staying |= {f"{path.rpartition('/')[0]}/{INDEX}" for path in staying if path.startswith("cache/")}
        going = [path for path in sorted(self.entries) if path not in staying]
        alive = set(map(unit_of, staying))
        marks = [mark for unit, mark in self.marks.items() if unit not in alive and mark.modified < self.cutoff]
        stages = [
            [self.entries[path] for path in going if self.kinds.get(path, "data") == kind]
            for kind in dict.fromkeys([*_MANIFESTS.values(), "data"])
        ]
        return Deletions([*stages, [mark for mark in marks if not mark.size]], self.kept)
