"""The preprocessing job: fit if needed, build the missing parts, and publish the dataset."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import pyarrow as pa
import ray

from airflow_provider_rayxla.cluster.preprocess import exact_numbers, packages, shard_writer
from airflow_provider_rayxla.cluster.preprocess.builder import Builder, common_packages, has_optional_columns, joined
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.prepare import feature_columns
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.schema.column_order import ColumnOrder
from airflow_provider_rayxla.data.sources import stretches
from airflow_provider_rayxla.data.sources.raw import RawReader, format_in
from airflow_provider_rayxla.devices.versions import imported, installed
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import WHOLE, Packages, Recipe, Request, SourceFile, count_files
from airflow_provider_rayxla.protocol.errors import StoreError, name_some
from airflow_provider_rayxla.protocol.periods import Times
from airflow_provider_rayxla.protocol.preprocess import PreprocessResult, PreprocessSpec
from airflow_provider_rayxla.protocol.secrets import without_untrained_variables
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets import raw_columns, states
from airflow_provider_rayxla.store.datasets.cache import (
    Cache,
    RecipeCache,
    Shards,
    Vanished,
    describe_result,
    shards_by_split,
    withheld_in,
)
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.file_times import FileTimes
from airflow_provider_rayxla.store.datasets.holdings import Holdings, Planned, parts_of
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartShard, plan, upgrades
from airflow_provider_rayxla.usercode import building

_REPORT_SECONDS = 30


@cache
def _builder(root: str, setup: str, archived: bool) -> Builder:
    recipe, raw, trained_on = json.loads(setup)
    columns = [from_json(RawColumn, column) for column in raw]
    return Builder(tasks.worker_store(root), from_json(Recipe, recipe), columns, trained_on, archived=archived)


def _build(root: str, setup: str, archived: bool, refreshed_at: float, build: Build) -> Part:
    builder = _builder(root, setup, archived)
    with without_untrained_variables(builder.recipe.preparation.variables):
        return builder.build(build, refreshed_at)


def _import_first(recipe: Recipe) -> None:
    with packages.running_user_code():
        building.import_all(recipe.preparation.imports)


def _survey(root: str, recipe: Recipe, files: list[SourceFile]) -> dict[str, list[RawColumn]]:
    with typed(" while reading the sources"):
        _import_first(recipe)
        return RawReader(tasks.worker_store(root).storage, recipe).survey(files)


def _times(root: str, recipe: Recipe, column: str, files: list[SourceFile]) -> dict[str, Times]:
    with typed(" while reading the sources"):
        _import_first(recipe)
        return RawReader(tasks.worker_store(root).storage, recipe).times(files, column)


def _widen(root: str, recipe: Recipe, schema: str, shard: PartShard) -> PartShard:
    return shard_writer.widen(RecipeCache(tasks.worker_store(root), recipe), shard, schema)


def read_training_rows(root: str, recipe: Recipe, raw: list[RawColumn], files: list[SourceFile]) -> Iterator[pa.Table]:
    _import_first(recipe)
    for _, pieces in RawReader(tasks.worker_store(root).storage, recipe).files(files, raw):
        yield from (rows for split, rows in pieces if split in ("train", WHOLE))


def training_rows(root: str, recipe: Recipe, raw: list[RawColumn], groups: list[list[SourceFile]]) -> Any:
    """The raw training rows as a Ray Dataset."""
    references = [ray.put(files) for files in groups]

    def read(batch: dict[str, Any]) -> Iterator[pa.Table]:
        for index in batch["id"]:
            yield from read_training_rows(root, recipe, raw, ray.get(references[index]))

    rows = tasks.numbered(len(groups)).map_batches(read, batch_size=None)
    # In file order, so that a state which depends on the order of the rows is the same each time.
    rows.context.execution_options.preserve_order = True
    exact_numbers.keep_exact(rows, raw)
    return rows


class Preprocessing:
    """`archived`: take the transform from its archive in the store, because the job's own code is another version."""

    def __init__(self, driver: Driver, *, archived: bool = False) -> None:
        self.driver, self.store, self.archived = driver, driver.store, archived
        self.cache = Cache(driver.store)
        # A variable of their own gives these tasks worker processes that never import the job's code.
        self._options: Json = {"runtime_env": {"env_vars": {"RAYXLA_ARCHIVED": "1"}}} if archived else {}

    def dataset(self, request: Request, earlier_state: str | None = None) -> tuple[Dataset, int]:
        """The dataset, and how many files had to be processed for it."""
        tasks.await_cpu(self.driver, **self._options)
        for _ in range(2):
            try:
                return self._dataset(request, earlier_state)
            except Vanished:
                say("A pruning has removed some of the cached data meanwhile.")
        raise StoreError("The dataset's state, code or shards were pruned while it was made. Run the task again.")

    def _dataset(self, request: Request, earlier_state: str | None) -> tuple[Dataset, int]:
        self.driver.update(phase="planning")
        asked = self._by_time(request) if request.lacks_times else request
        request = self.cache.with_known_state(asked)
        held, contract = self.cache.holdings(request), request.recipe.contract
        own = {} if contract else self._own_columns(request, held)
        raw = contract.raw if contract else self._merged(request, own)
        if not contract:
            feature_columns.check_names(request.recipe.feature_columns, [column.name for column in raw])
        if asked.fit and (request.fit or not self._state_holds(asked, raw)):
            request = self._fit(asked, raw)
            held = self.cache.holdings(request)
            if earlier_state not in (None, request.recipe.preparation.state_uri):
                say("The refit changed the state, so every file is processed again. state_from=... would avoid that.")
        cache = RecipeCache(self.store, request.recipe)
        # Pruning spares what a running job's progress names.
        self.driver.update(uses=[cache.folder, request.recipe.preparation.state_uri])
        on_cluster = self._installed(cache, held)
        planned = held.plan(raw, on_cluster)
        processed = self._build_parts(request, planned, raw, own)
        parts = parts_of(planned)
        cache.note_packages(on_cluster | common_packages(part.packages for part in parts))
        if withheld := withheld_in(parts):
            say(f"A prediction will not get {name_some(map(repr, withheld))}, which feature_columns do not give.")
        return self.cache.publish(request, self._one_schema(request, planned), raw, parts), processed

    def _state_holds(self, request: Request, raw: list[RawColumn]) -> bool:
        """Whether the known state of a request is what `fit` would return today."""
        recorded = self.cache.fitted_with(request, raw)
        if recorded and (changed := upgrades(recorded, packages.installed(recorded))):
            say(f"The state was fitted with other versions of {name_some(changed)}.")
            return False
        return recorded is not None

    def _installed(self, cache: RecipeCache, held: Holdings) -> Packages:
        """A worker's versions of the packages that made the cached rows."""
        noted = cache.packages() or {}
        names = sorted({*noted, *held.package_names})
        if not names:
            return {}
        ((_, found),) = tasks.each(packages.installed, [names], **self._options)
        if changed := upgrades(noted, found):
            say(f"Cached rows were made with other versions of {name_some(changed)}, and are made again.")
        return noted | found

    def _spread(self, recipe: Recipe, groups: list[list[SourceFile]]) -> list[list[list[SourceFile]]]:
        """For each group of files, the work of one task or more."""

        def spread(files: list[SourceFile]) -> list[list[SourceFile]]:
            alone = len(files) == 1 and format_in(recipe, files[0]) == "parquet"
            return [[file] for file in stretches.of(self.store.storage, files[0])] if alone else [files]

        return in_parallel(spread, groups)

    def _groups(self, recipe: Recipe, files: list[SourceFile]) -> list[list[SourceFile]]:
        groups = [item.files for item in plan(files, []) if isinstance(item, Build)]
        return [group for some in self._spread(recipe, groups) for group in some]

    def _by_time(self, request: Request) -> Request:
        known, found = FileTimes(self.store, request), dict[str, Times]()
        self.driver.update(phase="reading times", done=0, total=len(known.unknown), unit="files")
        read = partial(_times, self.store.root, request.recipe, known.rule.column)
        for _, some in tasks.each(read, self._groups(request.recipe, known.unknown), **self._options):
            found |= {key: found.get(key, Times()) + times for key, times in some.items()}
            self.driver.update(done=len(found))
            self.driver.advanced()
        known.add(found)
        return known.applied()

    def _own_columns(self, request: Request, held: Holdings) -> dict[str, list[RawColumn]]:
        """Each file's, found before any is transformed, so that the transform gets a column in one type."""
        unknown = [file for file in request.files if file.id not in held.own]
        self.driver.update(phase="reading types", done=0, total=len(unknown), unit="files")
        known = in_parallel(RawReader(self.store.storage, request.recipe).known_columns, unknown)
        found = {file.id: own for file, own in zip(unknown, known, strict=True) if own is not None}
        groups = self._groups(request.recipe, [file for file in unknown if file.id not in found])
        surveyed: list[dict[str, list[RawColumn]]] = [{}] * len(groups)
        done = set(found)
        for index, some in tasks.each(partial(_survey, self.store.root, request.recipe), groups, **self._options):
            surveyed[index] = some
            done.update(some)
            self.driver.update(done=len(done))
            self.driver.advanced()
        # In the stretches' order, which is that of their categories.
        for key, own in (pair for some in surveyed for pair in some.items()):
            found[key] = raw_columns.combine([found.get(key, []), own], raw_types.widen)
        order = ColumnOrder(self.store, request.recipe)
        return {
            file.id: order.sorted(found[file.id]) if file.id in found else held.own[file.id] for file in request.files
        }

    def _merged(self, request: Request, own: dict[str, list[RawColumn]]) -> list[RawColumn]:
        raw = raw_columns.merge(own.values(), request.fitted_on, raw_types.widen)
        text = {column.name for column in raw if column.is_text}
        others = {
            column.name: f"{column.type} in {file.name}"
            for file in request.files
            for column in own[file.id]
            if column.name in text and not column.is_text and column.type != "null"
        }
        for name, where in others.items():
            say(f"The column {name!r} is text in every file, as some need that. On its own it would be {where}.")
        return raw

    def _fit(self, request: Request, raw: list[RawColumn]) -> Request:
        assert request.fit is not None
        self.driver.update(phase="fitting", done=None, total=None)
        say(f"Fitting {request.fit.reference} on the training rows of {len(request.training_files)} files.")
        rows = training_rows(self.store.root, request.recipe, raw, self._groups(request.recipe, request.training_files))
        kwargs, uri, imports = dict(request.fit.kwargs), request.previous, request.recipe.preparation.imports
        with packages.running_user_code():
            building.import_all(imports)
            fit = building.resolve(request.fit.reference, "fit")
            ready = {}
            if request.extends:
                ready["previous"] = states.decode_state(self.store.storage.read(uri), uri) if uri else None
            origin = "fit_kwargs and extend_from" if request.extends else "fit_kwargs"
            state = fit(rows, **building.keywords_for(fit, kwargs, origin, 1, ready=ready))
        state_uri = self.store.put_bytes("states", states.encode_state(state), states.SUFFIX)
        self.cache.add_state(request, state_uri, raw, packages.PackageUse(request.fit, imports, "pandas").so_far())
        return request.fitted(state_uri)

    def _build_parts(
        self, request: Request, planned: Planned, raw: list[RawColumn], own: dict[str, list[RawColumn]]
    ) -> int:
        """Replace every build in `planned` by its part."""
        slots = [
            (items, at, item) for items in planned.values() for at, item in enumerate(items) if isinstance(item, Build)
        ]
        total = count_files(file for _, _, build in slots for file in build.to_process)
        reused, done = count_files(request.files) - total, set[str]()
        for _, _, item in slots:
            item.own = {file.id: own[file.id] for file in item.files if own}
        self.driver.update(phase="preprocessing", done=0, total=total, unit="files", reused=reused)
        say(f"Processing {total} files, and reusing {reused}.")
        refreshed_at = time.time() if request.refresh else 0
        setup = json.dumps([to_json(request.recipe), list(map(to_json, raw)), request.trained_on])
        build = partial(_build, self.store.root, setup, self.archived, refreshed_at)
        said, read, kept = time.monotonic(), 0, 0
        for index, part in self._parts(request.recipe, build, [item for _, _, item in slots]):
            items, at, built = slots[index]
            items[at] = part
            fresh = [file for file in part.files if file.id not in built.copies]
            done.update(file.whole_id for file in built.to_process)
            read += sum(file.rows_read for file in fresh)
            kept += sum(sum(file.rows.values()) for file in fresh)
            self.driver.update(done=len(done))
            if time.monotonic() - said > _REPORT_SECONDS:
                said = time.monotonic()
                say(f"Processed {len(done)} of {total} files.")
        if total:
            say(f"Read {read:,} rows, and stored {kept:,}.")
        if request.refresh:
            self.cache.note_refresh(request.recipe, refreshed_at)
        return total

    def _parts(self, recipe: Recipe, make: Callable[[Build], Part], builds: list[Build]) -> Iterator[tuple[int, Part]]:
        """Each build's index and part, as they finish. A large Parquet file is made by many tasks."""
        spread = self._spread(recipe, [[] if build.copies else build.files for build in builds])
        work = [
            (index, replace(build, files=files) if len(spread[index]) > 1 else build)
            for index, build in enumerate(builds)
            for files in spread[index]
        ]
        made: dict[int, dict[int, Part]] = {}
        for at, part in tasks.each(make, [build for _, build in work], **self._options):
            self.driver.advanced()
            index = work[at][0]
            made.setdefault(index, {})[at] = part
            if len(spread[index]) == 1:
                yield index, part
            elif len(made[index]) == len(spread[index]):
                part = joined([made[index][at] for at in sorted(made[index])])
                RecipeCache(self.store, recipe).add_part(part)
                yield index, part

    def _one_schema(self, request: Request, planned: Planned) -> Shards:
        found = shards_by_split(request, planned)
        origins: dict[str, str] = {}
        for part in parts_of(planned):
            for shard in part.all_shards:
                origins.setdefault(shard.schema, name_some((file.name for file in part.files), 2))
        if len(origins) <= 1:
            return found
        optional = has_optional_columns(request.recipe, request.files)
        named = ((name, columns.decode_schema(schema)) for schema, name in origins.items())
        schema = columns.encode_schema(columns.common_schema(named, optional_columns=optional))
        cache = RecipeCache(self.store, request.recipe)
        narrow = [shard for listed in found.values() for shard in listed if shard.schema != schema]
        intact = cache.intact()
        known = shard_writer.find_widened(cache, narrow, schema)
        wide = {shard.uri: copy for shard, copy in zip(narrow, known, strict=True) if copy and intact(copy)}
        missing = [shard for shard in narrow if shard.uri not in wide]
        for index, copy in tasks.each(partial(_widen, self.store.root, request.recipe, schema), missing):
            wide[missing[index].uri] = copy
        return {split: [wide.get(shard.uri, shard) for shard in listed] for split, listed in found.items()}


def run(driver: Driver) -> PreprocessResult:
    spec = from_json(PreprocessSpec, driver.spec.params)
    request = spec.request
    driver.update(cache_reason=spec.reason, versions=imported() | installed(["pandas"]))
    dataset, processed = Preprocessing(driver).dataset(request, spec.earlier_state)
    Cache(driver.store).remember(driver.spec.task, request, dataset)
    return describe_result(dataset, processed)
