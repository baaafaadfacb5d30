"""The driver's side of building a dataset's missing parts. Each task runs a `Builder`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from airflow_provider_rayxla.cluster.preprocess import shard_writer, shuffling
from airflow_provider_rayxla.cluster.preprocess.builder import builder_of, has_optional_columns, joined
from airflow_provider_rayxla.cluster.preprocess.setup import Setup
from airflow_provider_rayxla.cluster.preprocess.survey import FileColumns
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import say
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.dataset import Packages, Recipe, Request, SourceFile, count_files
from airflow_provider_rayxla.protocol.errors import name_some
from airflow_provider_rayxla.store.datasets.cache import (
    Cache,
    RecipeCache,
    Shards,
    proof_in,
    shards_by_split,
)
from airflow_provider_rayxla.store.datasets.holdings import Planned, parts_of
from airflow_provider_rayxla.store.datasets.outlines import Outline
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartShard
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import packages

# Yields the index and the part of each build, as they finish.
Make = Callable[[list[Build]], Iterator[tuple[int, Part]]]

_REPORT_SECONDS = 30
_NEIGHBOR_BYTES = 16 << 20


def _build(setup: Setup, refreshed_at: float, build: Build) -> Part:
    with builder_of(setup) as builder:
        return builder.build(build, refreshed_at)


def _installed(setup: Setup, names: list[str]) -> Packages:
    with builder_of(setup) as builder:
        # Getting the preparer loads the transform.
        return packages.installed(names) if builder.preparer else {}


def installed_for_transform(workers: Workers, setup: Setup, names: list[str]) -> Packages:
    """The versions of packages that are found only once the transform is loaded, as when it extends `sys.path`."""
    ((_, found),) = workers.each(partial(_installed, setup), [names])
    return found


def _widen(root: str, recipe: Recipe, schema: str, shard: PartShard) -> PartShard:
    return shard_writer.widen(RecipeCache(tasks.worker_store(root), recipe), shard, schema)


def build_missing(
    workers: Workers,
    request: Request,
    setup: Setup,
    planned: Planned,
    by_file: FileColumns,
    outlines: dict[str, Outline],
) -> int:
    """Replace every `Build` in `planned` by the part that it describes. Returns how many files were processed."""
    driver = workers.driver
    slots = [
        (items, at, item) for items in planned.values() for at, item in enumerate(items) if isinstance(item, Build)
    ]
    builds = [build for _, _, build in slots]
    total = count_files(file for build in builds for file in build.to_process)
    reused, done = count_files(request.files) - total, set[str]()
    for build in builds:
        build.own = {file.id: by_file[file.id] for file in build.files} if by_file else {}
    held = [*parts_of(planned), *(origin for build in builds for origin in build.origins)]
    if request.recipe.preparation.transform and not request.recipe.contract and not proof_in(held):
        # The largest build is the least likely to have no rows.
        largest = max(builds, key=lambda build: sum(file.size for file in build.to_process), default=Build())
        largest.proves = True
    driver.update(phase="preprocessing", done=0, total=total, unit="files", reused=reused)
    say(f"Processing {total} files, and reusing {reused}.")
    refreshed_at = time.time() if request.refresh else 0
    make: Make = partial(workers.each, partial(_build, setup, refreshed_at))
    if request.recipe.preparation.grouping:
        make = partial(shuffling.build_parts, workers, request, setup, outlines, refreshed_at)
    elif total:
        _choose_neighbor(request, builds)
    reported_at, rows_read, rows_stored = time.monotonic(), 0, 0
    for index, part in _run_builds(workers, request.recipe, make, builds):
        items, at, build = slots[index]
        items[at] = part
        processed = [file for file in part.files if file.id not in build.copies]
        done.update(file.whole_id for file in build.to_process)
        rows_read += sum(file.rows_read for file in processed)
        rows_stored += sum(sum(file.rows.values()) for file in processed)
        driver.update(done=len(done))
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            say(f"Processed {len(done)} of {total} files.")
    if total:
        say(f"Read {rows_read:,} rows, and stored {rows_stored:,}.")
    if request.refresh:
        Cache(workers.store).note_refresh(request.recipe, refreshed_at)
    return total


def _add_profiles(setup: Setup, work: tuple[Part, list[SourceFile]]) -> Part:
    with builder_of(setup) as builder:
        return builder.add_profiles(*work)


def add_missing_profiles(workers: Workers, request: Request, setup: Setup, planned: Planned) -> None:
    """Replace each part in `planned` that has no profiles by one that has."""
    files = {file.id: file for file in request.files}
    slots = [
        (items, at, part)
        for items in planned.values()
        for at, part in enumerate(items)
        if isinstance(part, Part) and not part.profiles_uri
    ]
    work = [(part, [files[file.id] for file in part.files]) for *_, part in slots]
    if work:
        say(f"Reading {sum(len(own) for _, own in work)} cached files again, for the statistics of their raw rows.")
    for index, part in workers.each(partial(_add_profiles, setup), work):
        items, at, _ = slots[index]
        items[at] = part
        workers.driver.advanced()


def _choose_neighbor(request: Request, builds: list[Build]) -> None:
    """Let rows of two files meet in the check for batch dependence, even if each build has only one new file."""
    if all(len(build.to_process) < 2 for build in builds):
        build = next(build for build in builds if build.to_process)
        own = build.to_process[0]
        others = (file for file in reversed(request.files) if file.name != own.name and file.size < _NEIGHBOR_BYTES)
        build.neighbor = next(others, None)


def _run_builds(workers: Workers, recipe: Recipe, make: Make, builds: list[Build]) -> Iterator[tuple[int, Part]]:
    """Each build's index and part, as they finish. A large Parquet file's part is joined from several tasks."""
    spread = workers.spread(recipe, [[] if build.copies else build.files for build in builds])
    work = [
        (index, replace(build, files=files, proves=build.proves and not at) if len(spread[index]) > 1 else build)
        for index, build in enumerate(builds)
        for at, files in enumerate(spread[index])
    ]
    made: dict[int, dict[int, Part]] = {}
    for at, part in make([build for _, build in work]) if work else []:
        workers.driver.advanced()
        index = work[at][0]
        made.setdefault(index, {})[at] = part
        if len(spread[index]) == 1:
            yield index, part
        elif len(made[index]) == len(spread[index]):
            cache = RecipeCache(workers.store, recipe)
            cache.add_part(part := joined(cache, [made[index][at] for at in sorted(made[index])]))
            yield index, part


def in_one_schema(store: Store, request: Request, planned: Planned) -> Shards:
    """The parts' shards by split. A shard with narrower types than the others is replaced by a widened copy."""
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
    cache = RecipeCache(store, request.recipe)
    narrow = [shard for listed in found.values() for shard in listed if shard.schema != schema]
    intact = cache.intact()
    known = shard_writer.find_widened(cache, narrow, schema)
    wide = {shard.uri: copy for shard, copy in zip(narrow, known, strict=True) if copy and intact(copy)}
    missing = [shard for shard in narrow if shard.uri not in wide]
    for index, copy in tasks.each(partial(_widen, store.root, request.recipe, schema), missing):
        wide[missing[index].uri] = copy
    return {split: [wide.get(shard.uri, shard) for shard in listed] for split, listed in found.items()}
