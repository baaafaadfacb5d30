"""Building parts with `group_by` or `order_by`, in three stages with a shuffle between them.

1. `_scatter` reads files, and sends each row to the bucket of its group.
2. `_transform` prepares a bucket's groups, and sends each prepared row to the build that has its file.
3. `_gather` writes a build's part, with each file's rows in their own order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess import outlining
from airflow_provider_rayxla.cluster.preprocess.builder import builder_of, has_optional_columns
from airflow_provider_rayxla.cluster.preprocess.setup import Setup
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime.driver import say
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.cluster.runtime.tasks import Message
from airflow_provider_rayxla.data.prepare import transform_proof
from airflow_provider_rayxla.data.prepare.grouped import HISTORY, GroupPreparer
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.sources.raw import ROW_NUMBER
from airflow_provider_rayxla.data.sources.stretches import Stretch
from airflow_provider_rayxla.protocol.dataset import WHOLE, Request, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.store.datasets.outlines import Outline, files_around
from airflow_provider_rayxla.store.datasets.parts import Build, Part, Tally
from airflow_provider_rayxla.usercode.packages import running_user_code

# In bytes of source files. Less than the first is all done by one Ray task.
_LEAST_TO_SHUFFLE, _BUCKET_BYTES = 8 << 20, 4 << 20
_MOST_BUCKETS = 4096
# The bytes of rows that a task collects before it sends them on.
_SENT_BYTES = 64 << 20

# The columns of `_Rows.tags`.
_BUILD, _FILE, _SPLIT, _RANK, _ROW = range(5)


class _NeedsOlderRows(Exception):
    """Some rows' features would change with earlier rows, and files that were not read have rows of their groups."""


@dataclass(frozen=True)
class _Input:
    """A file to read. `build` and `place` say where its rows go, and `rank` orders the ties between files."""

    file: SourceFile
    rank: int
    build: int = HISTORY
    place: int = 0


@dataclass(frozen=True)
class _Rows:
    """Rows on their way, each with its line in `tags`. Prepared rows come with what made them, as an empty part."""

    table: pa.Table
    tags: np.ndarray
    bucket: int = 0
    origin: Part | None = None


@dataclass(frozen=True)
class _Plan:
    """What the tasks of all stages know."""

    setup: Setup
    # For each build, the number of the split that lists its files.
    split_of: np.ndarray
    # The `Outline.groups` of the earlier files that are not read.
    unread: dict[str, list[str]]
    proves: bool
    refreshed_at: float
    buckets: int = 1

    @property
    def splits(self) -> list[str]:
        return list(self.setup.recipe.splitting.splits or [WHOLE])


def _divided(table: pa.Table, tags: np.ndarray, keys: np.ndarray) -> Iterator[tuple[int, pa.Table, np.ndarray]]:
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else []:
        yield int(keys[rows[0]]), table.take(rows), tags[rows]


def _scatter(plan: _Plan, work: tuple[list[_Input], dict[int, Build]]) -> Iterator[Message]:
    """Whatever is for the last stage is sent under the negative key `~build`, which the second stage passes on."""
    (inputs, builds), waiting = work, list[tuple[str, pa.Table, np.ndarray]]()
    yield from ((~index, build) for index, build in builds.items())

    grouping = plan.setup.recipe.preparation.grouping
    assert grouping is not None

    def sent() -> Iterator[Message]:
        table = columns.concatenate([(name, rows) for name, rows, _ in waiting], optional_columns=True)
        tags, hashes = np.concatenate([tags for *_, tags in waiting]), outlining.group_hashes(table, grouping)
        waiting.clear()
        for bucket, rows, own in _divided(table, tags, hashes % np.uint64(plan.buckets)):
            yield bucket, _Rows(rows, own)

    with builder_of(plan.setup) as builder, typed(" while reading the sources"):
        preparer, size = builder.preparer, 0
        assert isinstance(preparer, GroupPreparer)
        types = {id: own for build in builds.values() for id, own in build.own.items()}
        history = {one.file.id for one in inputs if one.build == HISTORY}
        read = builder.read([one.file for one in inputs], types, numbered=True, history=history)
        for one, (file, pieces, tally) in zip(inputs, read, strict=True):
            for split, rows in pieces:
                tags = np.empty((len(rows), 5), np.int64)
                tags[:, :_ROW] = one.build, one.place, plan.splits.index(split), one.rank
                tags[:, _ROW] = rows[ROW_NUMBER].to_numpy()
                try:
                    rows = preparer.select(rows, plan.setup.recipe.carried, is_history=one.build == HISTORY)
                except DataError as error:
                    raise DataError(f"{file.name}: {error.message}") from None
                waiting.append((file.name, rows, tags))
                if (size := size + rows.nbytes) > _SENT_BYTES:
                    size = 0
                    yield from sent()
            if one.build != HISTORY:
                yield ~one.build, (one.place, tally)
        if waiting:
            yield from sent()


def _transform(plan: _Plan, key: int, values: list[_Rows]) -> Iterator[Message]:
    if key < 0:
        yield from ((~key, value) for value in values)
        return
    tags = np.concatenate([rows.tags for rows in values])
    if (tags[:, _BUILD] == HISTORY).all():
        return
    # Without a hash, a row's split is that of its file's build.
    by_hash = bool(plan.setup.recipe.splitting.splits)
    splits = np.where(
        tags[:, _BUILD] == HISTORY, HISTORY, tags[:, _SPLIT] if by_hash else plan.split_of[tags[:, _BUILD]]
    )
    with builder_of(plan.setup) as builder:
        preparer, tables = builder.preparer, [rows.table for rows in values]
        assert isinstance(preparer, GroupPreparer)
        with typed(" in the transform"), running_user_code():
            done = preparer.prepare(tables, splits, plan.setup.recipe.carried, (tags[:, _RANK], tags[:, _ROW]))
            unsure = done.reach.open_ended() if plan.unread and done.reach else np.arange(0)
        hashes = outlining.group_hashes(done.given.take(unsure), preparer.grouping) if len(unsure) else None
        if hashes is not None and outlining.has_any_group(plan.setup.store.storage, plan.unread, hashes):
            raise _NeedsOlderRows("The transform may reach further back than lookback.")
        origin = builder.origin(transform_proof.sample_of(done.given) if plan.proves and len(done.rows) else None)
    tags = tags[done.origins]
    for build, table, own in _divided(done.rows, tags, tags[:, _BUILD]):
        yield build, _Rows(table, own, key, origin)


def _gather(plan: _Plan, key: int, values: list[object]) -> Iterator[Message]:
    (build,) = (value for value in values if isinstance(value, Build))
    tallies: dict[int, Tally] = dict(value for value in values if isinstance(value, tuple))
    pieces = sorted((value for value in values if isinstance(value, _Rows)), key=lambda rows: rows.bucket)
    by_file: dict[int, list[tuple[str, pa.Table]]] = {place: [] for place in tallies}
    if pieces:
        optional = has_optional_columns(plan.setup.recipe, build.files)
        table = columns.concatenate([("some groups", rows.table) for rows in pieces], optional_columns=optional)
        tags = np.concatenate([rows.tags for rows in pieces])
        order = np.lexsort((tags[:, _ROW], tags[:, _SPLIT], tags[:, _FILE]))
        table, tags = table.take(order), tags[order]
        starts = np.flatnonzero(np.diff(tags[:, [_FILE, _SPLIT]], axis=0, prepend=-1).any(axis=1))
        for start, end in zip(starts, [*starts[1:], len(tags)], strict=True):
            by_file[tags[start, _FILE]].append((plan.splits[tags[start, _SPLIT]], table[start:end]))
    prepared = ((iter(by_file[place]), tallies[place]) for place in sorted(tallies))
    with builder_of(plan.setup) as builder:
        yield key, builder.write(build, plan.refreshed_at, prepared, lambda: [r.origin for r in pieces if r.origin])


def _ranks(files: Sequence[SourceFile], history: set[str]) -> list[int]:
    """Ties go by the files' names. A prediction's history comes before its rows."""
    keys = [(f.id not in history, f.name, f.row_groups.start if isinstance(f, Stretch) else 0) for f in files]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return [ranks[key] for key in keys]


def _run(
    workers: Workers, request: Request, plan: _Plan, builds: list[Build], others: list[SourceFile]
) -> Iterator[Message]:
    units = [
        [_Input(file, 0, index, place) for place, file in enumerate(build.to_process)]
        for index, build in enumerate(builds)
    ]
    units += [[_Input(file, 0) for file in files] for files in workers.groups(request.recipe, others)]
    history = {file.id for file in request.history if request.recipe.predicting}
    ranks = iter(_ranks([one.file for unit in units for one in unit], history))
    work = [
        ([replace(one, rank=next(ranks)) for one in unit], dict(enumerate(builds[index : index + 1], index)))
        for index, unit in enumerate(units)
    ]
    size = sum(len(one.file.span) if isinstance(one.file, Stretch) else one.file.size for unit in units for one in unit)
    if size < _LEAST_TO_SHUFFLE and sum(map(len, units)) <= 200:
        work = [([one for inputs, _ in work for one in inputs], dict(enumerate(builds)))]
    plan = replace(plan, buckets=min(_MOST_BUCKETS, max(1, math.ceil(size / _BUCKET_BYTES))))
    return workers.shuffled(work, *(partial(stage, plan) for stage in (_scatter, _transform, _gather)))


def build_parts(
    workers: Workers,
    request: Request,
    setup: Setup,
    outlines: dict[str, Outline],
    refreshed_at: float,
    builds: list[Build],
) -> Iterator[tuple[int, Part]]:
    """Each build's index and part. The request's other files are read as far as these builds' rows need them."""
    grouping, wanted = request.recipe.preparation.grouping, [file for build in builds for file in build.to_process]
    assert grouping is not None
    ids = {file.id for file in wanted}
    near = others = [file for file in (*request.files, *request.history) if wanted and file.id not in ids]
    earlier: list[SourceFile] = []
    if not request.recipe.predicting:
        near, earlier = files_around(wanted, others, outlines, grouping)
    if near:
        say(f"Reading {len(near)} more files, for the other rows of their groups.")
    numbers = {file.id: number for number, files in enumerate(request.sources.values()) for file in files}
    split_of = np.array([numbers[build.files[0].id] for build in builds])
    unread = {file.whole_id: outlines[file.whole_id].groups for file in earlier}
    plan = _Plan(setup, split_of, unread, any(build.proves for build in builds), refreshed_at)
    try:
        # No part is written before every bucket is transformed, so nothing is left of a run that is given up.
        yield from _run(workers, request, plan, builds, near)
    except _NeedsOlderRows:
        say("Some rows' features may reach further back than lookback. Reading all earlier files, to check that.")
        yield from _run(workers, request, replace(plan, unread={}), builds, [*near, *earlier])
