"""Parts, the units that the cache reuses, and the plan of which to keep and which to build. Pure functions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Column, Packages, Shard, SourceFile
from airflow_provider_rayxla.protocol.statistics import Statistics

# Files are grouped into builds of this many source bytes: enough builds to share out, and no needlessly tiny shards.
_SMALLEST_BUILD = 1 << 20
_LARGEST_BUILD = 32 << 20
_BUILDS_WANTED = 64
_MOST_FILES = 1000
# A tiny file a day makes a tiny part a day. Past this many in a row, they are merged.
_MOST_SMALL_PARTS = 32
# What a name has before its date, or else its folder. Tomorrow's file of such a series sorts after today's.
_SERIES = re.compile(r".*?(?=(?<!\d)(19|20)\d\d[-/_]?(month=)?[01]\d)|.*/|", re.DOTALL)


@dataclass(frozen=True)
class PartShard(Shard):
    """`schema` is Arrow's serialized form in base64. `columns` is what a dataset's manifest says of it."""

    schema: str
    columns: dict[str, Column]
    statistics: dict[str, Statistics] | None = None


@dataclass(frozen=True)
class PartFile:
    """How many rows of each split one source file gave, and how many were read from it.

    `refreshed_at` is when `refresh=True` last made its rows, in epoch seconds. It outdates all earlier ones.
    `schemas` points, by split, to the part's schema that its rows had before they shared a shard with other files'.
    `own` points to the part's list of the raw columns that the file has when it is read alone.
    """

    id: str
    name: str
    rows: dict[str, int]
    rows_read: int
    refreshed_at: float = 0
    schemas: dict[str, int] = field(default_factory=dict)
    own: int | None = None


@dataclass(frozen=True)
class Part:
    """The prepared rows of a run of source files. In each split's shards they follow each other in `files` order.

    `seen` has the raw columns of the dataset that they were prepared for. `reader` is the `READER_VERSION` that read
    them, and `packages` are those that the transform used. `withheld` is as in the `Contract`.
    """

    files: list[PartFile]
    shards: dict[str, list[PartShard]]
    schemas: list[str] = field(default_factory=list)
    columns: list[list[RawColumn]] = field(default_factory=list)
    seen: list[RawColumn] = field(default_factory=list)
    reader: int = 1
    packages: Packages = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)

    @property
    def all_shards(self) -> list[PartShard]:
        return [shard for shards in self.shards.values() for shard in shards]


def upgrades(recorded: Packages, installed: Packages) -> list[str]:
    """Each package whose two versions differ, in words."""
    differing = sorted(name for name, version in recorded.items() if installed.get(name, version) != version)
    return [f"{name} ({recorded[name]} and {installed[name]})" for name in differing]


def with_columns(part: Part, seen: list[RawColumn], own: Mapping[str, list[RawColumn]]) -> Part:
    """With a record of the raw columns of those files that `own` has."""
    lists = {repr(own[file.id]): own[file.id] for file in part.files if file.id in own}
    places = {text: place for place, text in enumerate(lists)}
    files = [replace(file, own=places[repr(own[file.id])] if file.id in own else None) for file in part.files]
    return replace(part, files=files, columns=list(lists.values()), seen=seen)


@dataclass
class Build:
    """A part to make. A file in `copies` takes its rows from the part at that index of `origins`; others are read.

    `stamps` has the `refreshed_at` that a file's rows keep, and `own` its own raw columns.
    """

    files: list[SourceFile] = field(default_factory=list)
    copies: dict[str, int] = field(default_factory=dict)
    origins: list[Part] = field(default_factory=list)
    stamps: dict[str, float] = field(default_factory=dict)
    own: dict[str, list[RawColumn]] = field(default_factory=dict)

    @property
    def to_process(self) -> list[SourceFile]:
        return [file for file in self.files if file.id not in self.copies]

    def add(self, file: SourceFile, origin: Part | None) -> None:
        self.files.append(file)
        if origin is not None:
            if not self.origins or self.origins[-1] is not origin:
                self.origins.append(origin)
            self.copies[file.id] = len(self.origins) - 1


def _is_small(part: Part, sizes: dict[str, int]) -> bool:
    return len(part.files) < _MOST_FILES // 2 and sum(sizes[file.id] for file in part.files) < _SMALLEST_BUILD // 2


def _cover(files: Sequence[SourceFile], ids: list[str], parts: Iterable[Part]) -> list[Part | SourceFile]:
    """The files in order, with each run that a part holds exactly replaced by that part."""
    starting: dict[str, list[Part]] = {}
    for part in parts:
        starting.setdefault(part.files[0].id, []).append(part)
    covered: list[Part | SourceFile] = []
    at = 0
    while at < len(files):
        fitting = [p for p in starting.get(ids[at], []) if [f.id for f in p.files] == ids[at : at + len(p.files)]]
        best = max(fitting, key=lambda part: len(part.files), default=None)
        covered.append(best or files[at])
        at += len(best.files) if best else 1
    return covered


def plan(files: Sequence[SourceFile], parts: Sequence[Part], damaged: Sequence[Part] = ()) -> list[Part | Build]:
    """The parts of a dataset, in the order of `files`. No file that any of `parts` holds is processed again.

    `damaged` parts give no rows, but still show which rows a refresh has outdated.
    """
    ids = [file.id for file in files]
    by_id = dict(zip(ids, files, strict=True))
    sizes = {key: file.size for key, file in by_id.items()}
    versions = sorted((held for part in (*parts, *damaged) for held in part.files), key=lambda held: held.refreshed_at)
    latest = {held.id: held.refreshed_at for held in versions}
    origin = {held.id: part for part in parts for held in part.files if held.refreshed_at == latest[held.id]}
    covered = _cover(files, ids, (p for p in parts if all(held.refreshed_at == latest[held.id] for held in p.files)))
    runs: list[Part | SourceFile] = []
    for is_small, items in groupby(covered, lambda item: isinstance(item, Part) and _is_small(item, sizes)):
        run: list[Any] = list(items)
        merges = is_small and len(run) > _MOST_SMALL_PARTS
        runs += [by_id[held.id] for part in run for held in part.files] if merges else run
    planned = _group(runs, origin)
    for build in (item for item in planned if isinstance(item, Build)):
        build.stamps = {file.id: latest[file.id] for file in build.files if latest.get(file.id)}
    return planned


def _series(file: SourceFile) -> str:
    return _SERIES.match(file.name)[0]  # type: ignore[index]


def _is_seam(last: SourceFile, file: SourceFile, origin: dict[str, Part], *, sizeable: bool) -> bool:
    """Whether later files will likely sort between these two. A part that they interrupt must be written again."""
    return sizeable and ((last.id not in origin and file.id in origin) or _series(last) != _series(file))


def _group(covered: list[Part | SourceFile], origin: dict[str, Part]) -> list[Part | Build]:
    total = sum(item.size for item in covered if isinstance(item, SourceFile))
    target = min(_LARGEST_BUILD, max(_SMALLEST_BUILD, total // _BUILDS_WANTED))
    planned: list[Part | Build] = []
    size = 0
    for item in covered:
        if isinstance(item, Part):
            planned.append(item)
            continue
        build = planned[-1] if planned else None
        if (
            not isinstance(build, Build)
            or size + item.size // 2 >= target
            or len(build.files) == _MOST_FILES
            or _is_seam(build.files[-1], item, origin, sizeable=size >= target // 8)
        ):
            build, size = Build(), 0
            planned.append(build)
        build.add(item, origin.get(item.id))
        size += item.size
    return planned
