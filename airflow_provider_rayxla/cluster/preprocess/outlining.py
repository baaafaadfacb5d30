"""Learning each source file's keys and times, from which `store/datasets/outlines.py` decides what is up to date."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.cluster.preprocess.setup import Setup, task_reader
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.prepare.groups import times_of
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.sources.splits import row_hashes
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.contract import of_source
from airflow_provider_rayxla.protocol.dataset import Grouping, Request, SourceFile, Splitting
from airflow_provider_rayxla.protocol.errors import DataError, StoreError
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets import shard_files
from airflow_provider_rayxla.store.datasets.outlines import Outline, OutlineIndex, Span, put_object, whole_files

_FILE, _GROUP = "rayxla.file", "rayxla.group"
# A straggler from last year gets a span of its own, so that its file does not seem to cover the whole year.
_MOST_SPANS = 16
_BYTES_PER_TASK = 16 << 20


def group_hashes(rows: pa.Table, grouping: Grouping) -> np.ndarray:
    return row_hashes(rows, grouping.group_by) if grouping.group_by else np.zeros(len(rows), np.uint64)


def _spans(times: np.ndarray, lookback: int) -> list[Span]:
    times = np.unique(times)
    gaps = np.diff(times)
    cuts = np.sort([at for at in np.argsort(-gaps)[: _MOST_SPANS - 1] if gaps[at] > lookback]).astype(np.int64)
    return [[int(part[0]), int(part[-1])] for part in np.split(times, cuts + 1) if len(part)]


def _matched(setup: Setup, keys: pa.Table) -> dict[str, int]:
    """By file, a checksum of its distinct keys together with what they match."""
    rows, ages = setup.joins(raw_types.conform(keys, of_source(setup.raw), {}))
    for position, own in enumerate(ages):
        rows = rows.append_column(f"rayxla.age.{position}", [own])
    files = keys[_FILE].combine_chunks().dictionary_encode()
    sums = np.zeros(len(files.dictionary), np.uint64)
    np.add.at(sums, files.indices.to_numpy(), row_hashes(rows.drop_columns(_FILE), []))
    return dict(zip(files.dictionary.to_pylist(), sums.tolist(), strict=True))


def _key_rows(setup: Setup, files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, pa.Table]]:
    """The files' key columns alone, which is much quicker to read than all."""
    recipe = setup.recipe
    raw = [column for column in of_source(setup.raw) if column.name in recipe.preparation.key_columns]
    reading = replace(recipe.reading, read_options={**recipe.reading.read_options, "columns": [c.name for c in raw]})
    narrow = replace(recipe, reading=reading, splitting=Splitting(), predicting=True)
    for file, pieces in task_reader(setup.root, narrow, archived=setup.archived).files(files, raw):
        for _, rows in pieces:
            yield file, columns.without_dictionaries(setup.with_keys(rows).select([column.name for column in raw]))


def _outline(setup: Setup, folder: str, tables: str, files: list[SourceFile]) -> dict[str, Outline]:
    preparation, grouping = setup.recipe.preparation, setup.recipe.preparation.grouping
    joined_by = {name for join in preparation.joins for name, _ in join.pairs}
    keys, groups, times = [], [], {file.whole_id: [np.arange(0)] for file in files}

    def stored(pieces: list[tuple[str, pa.Table]]) -> tuple[pa.Table, list[str]]:
        named = [(id, table.append_column(_FILE, pa.repeat(id, len(table)))) for id, table in pieces]
        table = columns.concatenate(named, optional_columns=False)
        return table, [put_object(setup.store, folder, shard_files.encode(table))]

    with typed(" while reading the sources"):
        for file, rows in _key_rows(setup, files):
            if names := [name for name in rows.column_names if name in joined_by]:
                keys.append((file.whole_id, rows.select(names).group_by(names, use_threads=False).aggregate([])))
            if grouping and grouping.lookback is not None:
                rows = rows if set(grouping.columns) <= set(rows.column_names) else setup.joins(rows)[0]
                groups.append((file.whole_id, pa.table({_GROUP: np.unique(group_hashes(rows, grouping))})))
                try:
                    times[file.whole_id].append(np.unique(times_of(rows, grouping)))  # type: ignore[arg-type]
                except DataError as error:
                    raise DataError(f"{file.name}: {error.message}") from None
        all_keys, key_uris = stored(keys) if keys else (None, [])
        matched, group_uris = _matched(setup, all_keys) if keys else {}, stored(groups)[1] if groups else []
    lookback = (grouping and grouping.lookback) or 0
    return {
        id: Outline(_spans(np.concatenate(own), lookback), group_uris, key_uris, matched.get(id, 0), tables)
        for id, own in times.items()
    }


def _read(storage: Storage, uri: str) -> pa.Table:
    try:
        return shard_files.decode(storage.read(uri))
    except (OSError, pa.ArrowException):
        storage.delete([uri])
        raise StoreError(f"{uri} is missing or damaged. Run the task again, which makes it anew.") from None


def _match_again(setup: Setup, uris: list[str]) -> dict[str, dict[str, int]]:
    """By object and then by file, the checksum of what its keys match now."""
    with typed(" while matching the keys"):
        tables = in_parallel(partial(_read, setup.store.storage), uris)
        # One join for all objects is far quicker than one for each, of which there may be one a day.
        named = [
            (
                uri,
                table.drop_columns(_FILE).append_column(_FILE, pc.binary_join_element_wise(table[_FILE], str(at), " ")),
            )
            for at, (uri, table) in enumerate(zip(uris, tables, strict=True))
        ]
        found: dict[str, dict[str, int]] = {uri: {} for uri in uris}
        for name, matched in _matched(setup, columns.concatenate(named, optional_columns=False)).items():
            id, _, at = name.partition(" ")
            found[uris[int(at)]][id] = matched
        return found


def has_any_group(storage: Storage, outlines: dict[str, list[str]], hashes: np.ndarray) -> bool:
    """Whether one of these files has rows of one of the groups. `outlines` has each file's `Outline.groups`."""
    ids = pa.array(list(outlines), pa.string())

    def has(uri: str) -> bool:
        table = _read(storage, uri)
        return bool(np.isin(table.filter(pc.is_in(table[_FILE], ids))[_GROUP].to_numpy(), hashes).any())

    return any(in_parallel(has, {uri for uris in outlines.values() for uri in uris}))


def outlines_of(workers: Workers, request: Request, setup: Setup) -> dict[str, Outline]:
    """Each file's outline by its `whole_id`. Only new files are read. If a table has changed, stored keys are."""
    files, preparation = whole_files(request), request.recipe.preparation
    has_lookback = preparation.grouping and preparation.grouping.lookback is not None
    if not preparation.joins and (request.recipe.predicting or not has_lookback):
        return {file.whole_id: Outline() for file in files}
    index, driver = OutlineIndex(workers.store, request, setup.raw), workers.driver
    added = [[column.name, column.type] for column in setup.raw if column.join is not None]
    tables = digest([[listing.version for listing in request.joined], added])
    found = {file.whole_id: index.known[file.whole_id] for file in files if file.whole_id in index.known}
    outdated = {id: outline for id, outline in found.items() if outline.tables != tables}
    if preparation.grouping and {name for name, _ in added} & set(preparation.grouping.columns):
        # The groups or their times come from a table, and so may have changed with it.
        found, outdated = {id: outline for id, outline in found.items() if id not in outdated}, {}
    driver.update(phase="reading keys", done=0, total=len(files) - len(found), unit="files")
    batches: dict[int, list[str]] = {}
    size, now = 0, dict[str, dict[str, int]]()
    for uri in sorted({uri for outline in outdated.values() for uri in outline.keys}):
        batches.setdefault((size := size + index.sizes[uri]) // _BYTES_PER_TASK, []).append(uri)
    for _, of_task in workers.each(partial(_match_again, setup), list(batches.values())):
        now |= of_task
    for id, outline in outdated.items():
        found[id] = replace(outline, matched=sum(now[uri].get(id, 0) for uri in outline.keys) % 2**64, tables=tables)
    new: dict[str, Outline] = {}
    unknown = workers.groups(request.recipe, [file for file in files if file.whole_id not in found])
    for _, of_files in workers.each(partial(_outline, setup, index.folder, tables), _few(unknown)):
        new |= {id: new.get(id, Outline()) + outline for id, outline in of_files.items()}
        driver.update(done=len(new))
        driver.advanced()
    index.save(found | new)
    return found | new


def _few(groups: list[list[SourceFile]]) -> list[list[SourceFile]]:
    """Little data is read by one task, which saves starting Ray Data."""
    files = [file for group in groups for file in group]
    return [files] if 0 < len(files) <= 32 and sum(file.size for file in files) < _BYTES_PER_TASK else groups
