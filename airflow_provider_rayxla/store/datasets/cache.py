"""The preprocessing cache: looking up what it has, and publishing datasets from it. Airflow and jobs both use this."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from airflow_provider_rayxla.protocol import statistics
from airflow_provider_rayxla.protocol.codec import Json, digest, from_json, to_json
from airflow_provider_rayxla.protocol.contract import RawColumn, layout_of, of_source
from airflow_provider_rayxla.protocol.dataset import (
    READER_VERSION,
    WHOLE,
    Column,
    Manifest,
    Packages,
    Recipe,
    Request,
    Shard,
    count_files,
)
from airflow_provider_rayxla.protocol.errors import DataError, FormatError, name_some
from airflow_provider_rayxla.protocol.joins import JoinFacts
from airflow_provider_rayxla.protocol.preprocess import PreprocessResult
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets import profiles, raw_columns
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.holdings import Holdings, Planned, parts_of
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartShard, upgrades
from airflow_provider_rayxla.store.folder_index import read_folder
from airflow_provider_rayxla.store.root import Store

Shards = dict[str, list[PartShard]]


class Vanished(Exception):
    """Something that a new dataset refers to was pruned while the dataset was being assembled."""


def read_entry(store: Store, uri: str, kind: str) -> Json | None:
    """Read a document of the cache. A damaged one counts as missing, because it can be made again."""
    try:
        return store.read(uri, kind)
    except FormatError:
        return None


def _needs_arrow(one: RawColumn, other: RawColumn) -> RawColumn:
    """Take the place of `widen` in Airflow, which may have no pyarrow. The lookup then counts as a miss."""
    raise DataError(f"Only a job can find one type for {one.type} and {other.type}.")


class RecipeCache:
    """`cache/<recipe key>/`: the shards that one recipe has made, and the parts that list them."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.recipe = store, recipe
        self.folder = store.uri("cache", keys.recipe_key(store, recipe))

    def shard_uri(self, checksum: str) -> str:
        return f"{self.folder}/shards/{checksum[:32]}.parquet"

    def intact(self) -> Callable[[Shard], bool]:
        """List the shards once, and return a function that tells whether a shard exists at its full size."""
        sizes = {entry.uri: entry.size for entry in self.store.storage.list(f"{self.folder}/shards/")}
        return lambda shard: sizes.get(shard.uri) == shard.size

    def documents(self, folder: str, kind: str) -> dict[str, Json]:
        """Return the documents of a folder by URI, without those that are damaged."""
        found = {}
        for uri, data in read_folder(self.store.storage, f"{self.folder}/{folder}", may_write=True).items():
            with suppress(FormatError):
                found[uri] = self.store.decode(data, uri, kind)
        return found

    def parts(self) -> tuple[list[Part], list[Part]]:
        """Return two lists: the parts whose shards are all intact, and the damaged parts."""
        found = [from_json(Part, body) for body in self.documents("parts", "part").values()]
        intact = self.intact()
        parts = [(part, all(map(intact, part.all_shards))) for part in found]
        return [part for part, whole in parts if whole], [part for part, whole in parts if not whole]

    def add_part(self, part: Part) -> None:
        self.store.publish(f"{self.folder}/parts", "part", to_json(part))

    def packages(self) -> Packages | None:
        """Return the transform's package versions as the latest job found them. Airflow cannot see them itself."""
        body = read_entry(self.store, f"{self.folder}/packages.json", "packages")
        return body["packages"] if body else None

    def note_packages(self, packages: Packages) -> None:
        self.store.write(f"{self.folder}/packages.json", "packages", {"packages": packages})


class Cache:
    """The cache of a whole store. Small pointer files under `index/` map a request's key to its dataset or state."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def _pointer(self, folder: str, key: str) -> str:
        return self.store.uri("index", folder, f"{key}.json")

    def _follow(self, folder: str, key: str, installed: Packages | None = None) -> str | None:
        """Return the URI that a pointer names, or None if the pointer or its target is gone.

        If `installed` is given, the target must also have been made by the current `READER_VERSION`, and with the same
        versions of those packages.
        """
        body = read_entry(self.store, self._pointer(folder, key), "pointer")
        if body is None:
            return None
        if installed is not None and (body.get("reader") != READER_VERSION or upgrades(body["packages"], installed)):
            return None
        self.store.mark_used(body["uri"])
        return str(body["uri"]) if self.store.storage.stat(body["uri"]) else None

    def _point(self, folder: str, key: str, uri: str, **more: object) -> None:
        self.store.write(self._pointer(folder, key), "pointer", {"uri": uri, **more})

    def with_known_state(self, request: Request) -> Request:
        """Replace the request's `fit` by its resulting state, if the same fit has been done before."""
        if request.fit is None or request.refresh:
            return request
        # No package versions are compared here, because only a job can see those that `fit` uses.
        known = self._follow("states", keys.fit_key(self.store, request), installed={})
        return request.fitted(known) if known else request

    def add_state(self, request: Request, state_uri: str, raw: list[RawColumn], packages: Packages) -> None:
        key = keys.fit_key(self.store, request)
        self._point("states", key, state_uri, types=keys.types_key(raw), reader=READER_VERSION, packages=packages)

    def fitted_with(self, request: Request, raw: list[RawColumn]) -> Packages | None:
        """Return the packages that the request's cached state was fitted with, or None if its columns were not `raw`.

        The columns need this check because the key of a fit covers only the training files, while a file of another
        split can change the types in which the training rows are read.
        """
        body = read_entry(self.store, self._pointer("states", keys.fit_key(self.store, request)), "pointer")
        return body.get("packages") if body and body.get("types") == keys.types_key(raw) else None

    def lookup(self, request: Request) -> Dataset | None:
        """Return the dataset for a request if it exists or can be assembled from cached parts, without a job."""
        request = request if request.lacks_times else self.with_known_state(request)
        if request.fit or request.refresh or request.lacks_times:
            return None
        cache = RecipeCache(self.store, request.recipe)
        if (packages := cache.packages()) is None:
            return None
        if (dataset := self._known(cache, request, packages)) and dataset.record.profiles_uri:
            intact = cache.intact()
            if all(intact(shard) for split in dataset.splits for shard in dataset.shards(split)):
                return dataset
        # Only a job can tell what the files' rows match in a table, and which rows of other files they depend on.
        preparation = request.recipe.preparation
        return None if preparation.joins or preparation.grouping else self._from_parts(request, packages)

    def _known(self, cache: RecipeCache, request: Request, installed: Packages | None = None) -> Dataset | None:
        """Return the dataset that was last published for this request."""
        uri = self._follow("datasets", self._dataset_key(cache, request), installed)
        manifest = read_entry(self.store, uri, "dataset") if uri else None
        if not uri or not manifest:
            return None
        return Dataset(self.store, uri, profiles.with_added(self.store, uri, from_json(Manifest, manifest)))

    def _from_parts(self, request: Request, packages: Packages) -> Dataset | None:
        """Publish a dataset from cached parts, if they cover all its files and have one schema."""
        held, contract = self.holdings(request), request.recipe.contract
        try:
            own = (held.own.get(file.id, []) for file in request.files)
            raw = contract.raw if contract else raw_columns.merge(own, request.fitted_on, _needs_arrow)
        except DataError:
            return None
        # A job that was killed may have written parts without recording its packages, so their versions cannot be
        # compared.
        if not packages.keys() >= set(held.package_names):
            return None
        planned = held.plan(raw, packages)
        if any(isinstance(item, Build) or not item.profiles_uri for items in planned.values() for item in items):
            return None
        shards = shards_by_split(request, planned)
        schemas = {shard.schema for listed in shards.values() for shard in listed}
        with suppress(Vanished):
            return self.publish(request, shards, raw, parts_of(planned)) if len(schemas) <= 1 else None
        return None

    def _dataset_key(self, cache: RecipeCache, request: Request) -> str:
        # A refresh outdates every dataset that was put together from this recipe before it.
        refresh = read_entry(self.store, f"{cache.folder}/refresh.json", "refresh")
        return digest([keys.request_key(self.store, request), refresh])

    def note_refresh(self, recipe: Recipe, at: float) -> None:
        self.store.write(f"{RecipeCache(self.store, recipe).folder}/refresh.json", "refresh", {"at": at})

    def holdings(self, request: Request) -> Holdings:
        """Return the cached parts for a request. There are none on a refresh, or before the state is fitted."""
        empty = request.refresh or request.fit
        return Holdings(request, *(([], []) if empty else RecipeCache(self.store, request.recipe).parts()))

    def publish(
        self,
        request: Request,
        shards: Shards,
        raw: list[RawColumn] | None = None,
        parts: Sequence[Part] = (),
        joins: Sequence[JoinFacts] = (),
    ) -> Dataset:
        """Publish shards that share one schema as a dataset.

        The manifest is written first, and the pointer that makes it a cache hit last.
        """
        needed = "train" if "train" in shards else None
        if not any(shards[needed] if needed else shards.values()):
            files = request.training_files if needed else request.files
            raise DataError(
                f"The {'training split' if needed else 'dataset'} has no rows, from {len(files)} files "
                f"({name_some(file.name for file in files)}). Check the source, the splits and the transform."
            )
        every = [shard for listed in shards.values() for shard in listed]
        columns = {
            name: Column(type=c["type"], tensor=c["tensor"], nulls=sum(shard.columns[name]["nulls"] for shard in every))
            for name, c in every[0].columns.items()
        }
        splits = {split: [Shard(s.uri, s.rows, s.size, s.decoded_size) for s in own] for split, own in shards.items()}
        state_uri = request.recipe.preparation.state_uri
        facts = raw, every[0].schema, request.previous is not None, request.recipe.reading.source_version
        measured = statistics.merge(shard.statistics for shard in every)
        manifest = Manifest(
            request.recipe, state_uri, request.sources, columns, splits, *facts, measured, withheld_in(parts)
        )
        packages = {name: version for part in parts for name, version in part.packages.items()}
        manifest = replace(_with_layouts(manifest, parts), proof_uri=proof_in(parts), packages=packages)
        lagged = sorted({name for part in parts for name in part.lagged})
        manifest = replace(manifest, lagged=lagged, history=request.history, joins=list(joins))
        index_uri = profiles.index_of(self.store, request, parts)
        manifest = replace(manifest, profiles_uri=index_uri, raw_statistics=profiles.summary_of(parts))
        cache = RecipeCache(self.store, request.recipe)
        # If an upgrade has changed no row, the dataset keeps its URI, by which trainings and scores know it.
        earlier = self._known(cache, request)
        notes = {name: getattr(manifest, name) for name in ("proof_uri", "packages", "profiles_uri", "raw_statistics")}
        if earlier and replace(earlier.record, **notes) == manifest:
            if index_uri and not earlier.record.profiles_uri:
                profiles.add_to(self.store, earlier.uri, manifest)
            uri, manifest = earlier.uri, profiles.with_added(self.store, earlier.uri, earlier.record)
        else:
            uri = self.store.publish(self.store.uri("datasets"), "dataset", to_json(manifest))
        self._check_not_pruned(cache, [uri, index_uri], every)
        self._point("datasets", self._dataset_key(cache, request), uri, reader=READER_VERSION, packages=packages)
        return Dataset(self.store, uri, manifest)

    def _check_not_pruned(self, cache: RecipeCache, documents: list[str | None], shards: list[PartShard]) -> None:
        """Wait for a pruning that is under way, and raise Vanished if it deleted something that the dataset needs.

        Any later pruning sees the new manifest, and keeps what it refers to.
        """
        preparation = cache.recipe.preparation
        others = [*documents, preparation.state_uri, preparation.code_uri]
        named = [uri for uri in others if uri]
        self.store.usage.await_pruning([*named, *(shard.uri for shard in shards)])
        if not (all(map(cache.intact(), shards)) and all(map(self.store.storage.stat, named))):
            raise Vanished

    def _history_uri(self, task: TaskRef) -> str:
        return self._pointer("tasks", digest([task.dag_id, task.task_id, task.map_index]))

    def last_request(self, task: TaskRef) -> tuple[Request | None, str | None]:
        """Return the request and the state of the task's previous dataset. They are used only to explain a miss."""
        body = read_entry(self.store, self._history_uri(task), "request")
        if body is None:
            return None, None
        request = from_json(Request, body["request"])
        if uri := body.get("dataset_uri"):
            manifest = read_entry(self.store, uri, "dataset")
            request = replace(request, sources=from_json(Manifest, manifest).sources if manifest else {})
        return request, body["state_uri"]

    def remember(self, task: TaskRef, request: Request, dataset: Dataset) -> None:
        """Record the task's request, without its source files, which may be many and are in the manifest."""
        body = {"request": to_json(replace(request, sources={}, history=[])), "state_uri": dataset.state_uri}
        self.store.write(self._history_uri(task), "request", {**body, "dataset_uri": dataset.uri})
        self._point("makers", digest(self.store.relative(dataset.uri)), dataset.uri, task=to_json(task))

    def maker(self, dataset_uri: str) -> Json | None:
        """Return the task that last returned this dataset."""
        body = read_entry(self.store, self._pointer("makers", digest(self.store.relative(dataset_uri))), "pointer")
        return body and body["task"]


def shards_by_split(request: Request, planned: Planned) -> Shards:
    """List the shards of a plan by split. All its builds must have been replaced by their finished parts."""
    parts = {group: [item for item in items if isinstance(item, Part)] for group, items in planned.items()}
    if splits := request.recipe.splitting.splits:
        return {split: [s for part in parts[WHOLE] for s in part.shards.get(split, [])] for split in splits}
    return {split: [s for part in listed for s in part.shards.get(WHOLE, [])] for split, listed in parts.items()}


def _with_layouts(manifest: Manifest, parts: Sequence[Part]) -> Manifest:
    """Record how the columns of single files differ from the dataset's."""
    raw, layouts, has_gaps = of_source(manifest.raw or []), dict[str, str](), False
    usual = layout_of(raw)
    for part in parts:
        of_part = [layout_of(columns) for columns in part.columns]
        layouts |= {file.id: of_part[file.own] for file in part.files if file.own is not None}
        # A file without rows has no columns, and gave the transform nothing.
        has_gaps |= any(0 < len(columns) < len(raw) for columns in part.columns)
    return replace(manifest, layouts={id: one for id, one in layouts.items() if one != usual}, has_gaps=has_gaps)


def proof_in(parts: Sequence[Part]) -> str | None:
    return next((part.proof_uri for part in parts if part.proof_uri), None)


def withheld_in(parts: Sequence[Part]) -> list[str]:
    return sorted({name for part in parts for name in part.withheld})


def describe_result(dataset: Dataset, processed: int) -> PreprocessResult:
    rows = {split: dataset.rows(split) for split in dataset.splits}
    files = count_files(file for listed in dataset.record.sources.values() for file in listed)
    cache = "miss" if processed == files else "partial"
    return PreprocessResult(
        dataset.uri,
        dataset.state_uri,
        cache,
        rows,
        processed,
        files - processed,
        dataset.source_version,
        dataset.record.join_results,
    )
