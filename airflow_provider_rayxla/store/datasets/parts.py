"""Parts, which are the units that the cache reuses, and the plan of which to reuse and which to build.

A part holds the prepared rows of some consecutive source files. When a dataset is asked for, `plan` covers its list of
files with existing parts, and groups the remaining files into builds, each of which becomes a new part. Nothing here
reads or writes the store.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import Any

from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Column, Packages, Shard, SourceFile
from airflow_provider_rayxla.protocol.joins import Matches
from airflow_provider_rayxla.protocol.profiles import Profile
from airflow_provider_rayxla.protocol.statistics import Statistics

# The target size of a build, in source bytes. It aims at enough builds to keep a cluster busy, without making
# needlessly tiny shards.
_SMALLEST_BUILD = 1 << 20
_LARGEST_BUILD = 32 << 20
_BUILDS_WANTED = 64
_MOST_FILES = 1000
# A source that gets one tiny file a day gets one tiny part a day. More than this many consecutive small parts are
# merged.
_MOST_SMALL_PARTS = 32
# A file's series is its name up to the date in it, or its folder if it has no date. Tomorrow's file of a series sorts
# right after today's, so the end of a series is where new files will be inserted.
_SERIES = re.compile(r".*?(?=(?<!\d)(19|20)\d\d[-/_]?(month=)?[01]\d)|.*/|", re.DOTALL)


@dataclass(frozen=True)
class PartShard(Shard):
    """A shard with what is needed to publish it without reading it.

    `schema` is its serialized Arrow schema in base64. `columns` describes its columns as a dataset's manifest does.
    """

    schema: str
    columns: dict[str, Column]
    statistics: dict[str, Statistics] | None = None


@dataclass(frozen=True)
class PartFile:
    """What a part records about one of its source files.

    - `rows`: how many prepared rows it gave, by split. `rows_read` is the number of its raw rows.
    - `refreshed_at`: when `refresh=True` last prepared it, in epoch seconds. Rows of this file with an earlier time, in
      any part, are outdated.
    - `schemas`: by split, an index into `Part.schemas`. That is the schema which its rows had before they were widened
      to share a shard with other files' rows.
    - `own`: an index into `Part.columns`, for the raw columns that the file has when it is read on its own.
    - `context`: with joins or groups, a checksum of what else its rows depend on, as `outlines.py` describes.
    - `matches`: how its rows fared in each join.
    """

    id: str
    name: str
    rows: dict[str, int]
    rows_read: int
    refreshed_at: float = 0
    schemas: dict[str, int] = field(default_factory=dict)
    own: int | None = None
    context: str | None = None
    matches: list[Matches] = field(default_factory=list)


@dataclass
class Tally:
    """What is counted of a file's raw rows as they are read."""

    rows: int = 0
    matches: list[Matches] = field(default_factory=list)
    # By split, one for each batch.
    profiles: dict[str, list[Profile]] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        for split, more in other.profiles.items():
            self.profiles.setdefault(split, []).extend(more)
        self.rows += other.rows
        self.matches = [one + two for one, two in zip_longest(self.matches, other.matches, fillvalue=Matches())]


@dataclass(frozen=True)
class Part:
    """The prepared rows of consecutive source files. Within each split's shards, the rows are in the order of `files`.

    - `schemas` and `columns`: the distinct values that the entries of `files` refer to by index.
    - `seen`: the raw columns as the transform saw them, which are those of the whole dataset at the time.
    - `reader`: the `READER_VERSION` that read the files.
    - `packages`: the versions of the packages that the transform used.
    - `withheld` and `lagged`: what the check of `feature_columns` found, as in `Contract`.
    - `proof_uri`: the transform's proof, as in `Contract`. One part of a dataset has it.
    - `profiles_uri`: its files' profiles. `raw_statistics` has them in brief, and `ids` the columns that seem to be
      ids.
    """

    files: list[PartFile]
    shards: dict[str, list[PartShard]]
    schemas: list[str] = field(default_factory=list)
    columns: list[list[RawColumn]] = field(default_factory=list)
    seen: list[RawColumn] = field(default_factory=list)
    reader: int = 1
    packages: Packages = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)
    proof_uri: str | None = None
    lagged: list[str] = field(default_factory=list)
    profiles_uri: str | None = None
    raw_statistics: dict[str, Statistics] | None = None
    ids: list[str] = field(default_factory=list)

    @property
    def all_shards(self) -> list[PartShard]:
        return [shard for shards in self.shards.values() for shard in shards]


def upgrades(recorded: Packages, installed: Packages) -> list[str]:
    """Describe, for a message, each package whose installed version differs from the recorded one."""
    differing = sorted(name for name, version in recorded.items() if installed.get(name, version) != version)
    return [f"{name} ({recorded[name]} and {installed[name]})" for name in differing]


def with_columns(part: Part, seen: list[RawColumn], own: Mapping[str, list[RawColumn]]) -> Part:
    """Return the part with its raw columns recorded: the dataset's (`seen`), and each file's (`own`, by file id)."""
    lists = {repr(own[file.id]): own[file.id] for file in part.files if file.id in own}
    places = {text: place for place, text in enumerate(lists)}
    files = [replace(file, own=places[repr(own[file.id])] if file.id in own else None) for file in part.files]
    return replace(part, files=files, columns=list(lists.values()), seen=seen)


@dataclass
class Build:
    """The instructions for making one new part from `files`. The dicts are keyed by file id.

    - `copies`: the files whose prepared rows are copied from an existing part, each with that part's index in
      `origins`. All other files are read and transformed.
    - `stamps`: the `refreshed_at` to record for a file that has been refreshed.
    - `own`: the raw columns that a file has when it is read on its own.
    - `proves`: whether this build records the transform's proof.
    - `contexts`: the `context` to record for each file.
    - `neighbor`: another file of the dataset, whose first rows are added to the check for batch dependence.
    """

    files: list[SourceFile] = field(default_factory=list)
    copies: dict[str, int] = field(default_factory=dict)
    origins: list[Part] = field(default_factory=list)
    stamps: dict[str, float] = field(default_factory=dict)
    own: dict[str, list[RawColumn]] = field(default_factory=dict)
    proves: bool = False
    contexts: dict[str, str] = field(default_factory=dict)
    neighbor: SourceFile | None = None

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
    """Return the files in order, replacing each stretch of them by a part that holds exactly those files."""
    starting: dict[str, list[Part]] = {}
    for part in parts:
        starting.setdefault(part.files[0].id, []).append(part)
    covered: list[Part | SourceFile] = []
    at = 0
    while at < len(files):
        fitting = [p for p in starting.get(ids[at], []) if [f.id for f in p.files] == ids[at : at + len(p.files)]]
        best = max(fitting, key=lambda part: (len(part.files), bool(part.profiles_uri)), default=None)
        covered.append(best or files[at])
        at += len(best.files) if best else 1
    return covered


def plan(
    files: Sequence[SourceFile],
    parts: Sequence[Part],
    damaged: Sequence[Part] = (),
    contexts: Mapping[str, str] | None = None,
) -> list[Part | Build]:
    """Return the parts to reuse and the builds to make for a dataset, in the order of `files`.

    A file that one of `parts` holds in its context is not transformed again. If the part does not fit as a whole,
    the file's rows are copied from it. `damaged` parts supply no rows, but still show which rows a refresh has
    outdated.
    """
    ids = [file.id for file in files]
    by_id = dict(zip(ids, files, strict=True))
    sizes = {key: file.size for key, file in by_id.items()}
    # Only rows from a file's latest refresh may be used. `origin` maps each file to a part that has such rows.
    versions = sorted((held for part in (*parts, *damaged) for held in part.files), key=lambda held: held.refreshed_at)
    latest = {held.id: held.refreshed_at for held in versions}
    contexts = contexts or {}

    def is_current(held: PartFile) -> bool:
        return held.refreshed_at == latest[held.id] and held.context == contexts.get(held.id)

    origin = {held.id: part for part in parts for held in part.files if is_current(held)}
    covered = _cover(files, ids, (part for part in parts if all(map(is_current, part.files))))
    merged: list[Part | SourceFile] = []
    for is_small, items in groupby(covered, lambda item: isinstance(item, Part) and _is_small(item, sizes)):
        neighbours: list[Any] = list(items)
        if is_small and len(neighbours) > _MOST_SMALL_PARTS:
            # Turning the parts back into files lets `_group` copy their rows into fewer, larger parts.
            merged += [by_id[held.id] for part in neighbours for held in part.files]
        else:
            merged += neighbours
    planned = _group(merged, origin)
    for build in (item for item in planned if isinstance(item, Build)):
        build.stamps = {file.id: latest[file.id] for file in build.files if latest.get(file.id)}
        build.contexts = {file.id: contexts[file.id] for file in build.files if contexts}
    return planned


def _series(file: SourceFile) -> str:
    return _SERIES.match(file.name)[0]  # type: ignore[index]


def _is_insertion_point(last: SourceFile, file: SourceFile, origin: dict[str, Part], *, sizeable: bool) -> bool:
    """Whether future files will probably sort between these two, which makes this a good place to end a build.

    That is so at the end of a series, and where new files are followed by ones that the cache already has. A part has
    to be rewritten when a file is inserted into its middle. A build that is not yet `sizeable` is not ended for this.
    """
    return sizeable and ((last.id not in origin and file.id in origin) or _series(last) != _series(file))


def _group(covered: list[Part | SourceFile], origin: dict[str, Part]) -> list[Part | Build]:
    """Group consecutive files into builds of about the target size, and leave the parts between them as they are."""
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
            or _is_insertion_point(build.files[-1], item, origin, sizeable=size >= target // 8)
        ):
            build, size = Build(), 0
            planned.append(build)
        build.add(item, origin.get(item.id))
        size += item.size
    return planned
