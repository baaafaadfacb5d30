"""Which rows a model was trained on, through all its warm starts, and whether a split has some of them.

Rows are identified by their source files and by the rule that chose them from those files. No row is read.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import digest, from_json, to_json
from airflow_provider_rayxla.protocol.conditions import Condition, negated
from airflow_provider_rayxla.protocol.contract import layout_of, of_source
from airflow_provider_rayxla.protocol.dataset import WHOLE, Manifest, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import name_some
from airflow_provider_rayxla.protocol.periods import Period
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.root import Store

_KIND = "training-rows"
_HASHED_BY_VALUE = ("int", "uint", "float", "double", "bool", "date", "timestamp")
_OTHER_AS_TEXT = ("float", "double", "decimal", "bool", "date", "timestamp")
_KEEP_VALUES = ("float", "float64", "double", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
# A hash of whole rows changes with these options, since they change which values a row has.
_HASHED_OPTIONS = ("columns", "column_names", "hive_columns", "date_formats", "null_values")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}


@dataclass(frozen=True)
class Share:
    """The rows whose hash, between 0 and 1, is from `start` until before `end`.

    Equal `rule`s give a row the same hash. `columns` stands for the raw columns, if the hash covers them all.
    Of the hashed columns, `by_type` has those whose hash would change if their files had mixed types, such as those of
    text, and `moved` those where that has happened. `typed` has those whose values would hash otherwise as text.
    """

    rule: str
    start: float
    end: float
    columns: str | None = None
    by_type: list[str] | None = None
    moved: list[str] = field(default_factory=list)
    typed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Portion:
    """The rows of some files that are in a hash's `share` or in a `period`, and pass a table's `condition`.

    `files` has short checksums of the files' names, contents and columns. It is None if those are no longer known.
    """

    share: Share | None = None
    period: Period | None = None
    condition: Condition | None = None
    files: list[str] | None = None
    tables: list[str] = field(default_factory=list)


def _name_key(file: SourceFile) -> str:
    return digest(file.name)[:14]


def _content_key(file: SourceFile) -> str:
    return digest([file.size, file.version or file.name])[:14]


def _layout_keys(manifest: Manifest, files: Sequence[SourceFile]) -> dict[str, str]:
    """By name, a checksum that changes when a file is written again with other columns."""
    usual = layout_of(manifest.raw or [])
    return {file.name: digest([file.name, manifest.layouts.get(file.id, usual)])[:14] for file in files}


def _rule_of(recipe: Recipe, split: str, manifest: Manifest | None) -> Portion:
    splitting, tables = recipe.splitting, [table.name for table in recipe.reading.tables]
    if splitting.by_time:
        return Portion(period=splitting.by_time.period(split), tables=tables)
    if not splitting.splits:
        return Portion()
    # Splits take their shares of the hash in the order of their names.
    start = sum(share for name, share in splitting.splits.items() if name < split)
    bounds = round(start, 9), round(start + splitting.splits[split], 9)
    hashed = [column for column in of_source((manifest and manifest.raw) or []) if splitting.hashes(column.name)]
    share = Share(
        "",
        *bounds,
        by_type=sorted(c.name for c in hashed if not c.mixed and not c.type.startswith(_HASHED_BY_VALUE)),
        moved=sorted(c.name for c in hashed if c.moves_rows),
        typed=sorted(c.name for c in hashed if c.type.startswith(_OTHER_AS_TEXT)),
    )
    if keys := splitting.split_hash_by:
        return Portion(replace(share, rule=digest([keys, splitting.by_content and "path" in keys])), tables=tables)
    given = recipe.reading.read_options
    options = {name: given.get(name) for name in _HASHED_OPTIONS}
    options["columns"] = sorted(options["columns"] or [])
    # Integers and float64 keep the values that were read. Any other declared type may round them, or make them text.
    if types := {name: kind for name, kind in given.get("column_types", {}).items() if kind not in _KEEP_VALUES}:
        options["column_types"] = types
    columns = digest(sorted(column.name for column in hashed)) if hashed else None
    return Portion(replace(share, rule=digest([options, splitting.by_content]), columns=columns), tables=tables)


def _portions_of(manifest: Manifest, split: str) -> Iterator[tuple[Portion, list[SourceFile]]]:
    """A split's files, grouped by the filter that their rows had to pass."""
    if split not in manifest.splits:
        return
    rule = _rule_of(manifest.recipe, split, manifest)
    groups: dict[str, tuple[Portion, list[SourceFile]]] = {}
    for file in manifest.sources.get(WHOLE if rule.share else split, []):
        condition = file.table.condition if file.table else None
        groups.setdefault(repr(condition), (replace(rule, condition=condition), []))[1].append(file)
    yield from groups.values()


def _training_split(manifest: Manifest) -> list[Portion]:
    portions = []
    for portion, files in _portions_of(manifest, "train"):
        keys = {key(file) for file in files for key in (_name_key, _content_key)}
        if portion.share and portion.share.columns:
            keys.update(_layout_keys(manifest, files).values())
        portions.append(replace(portion, files=sorted(keys)))
    return portions


def _exclude(one: Condition | None, other: Condition | None) -> bool:
    """True only if no row can pass both filters."""
    if one is None or other is None:
        return False
    for joined, rest in ((one, other), (other, one)):
        if joined[0] == "or":
            return all(_exclude(part, rest) for part in joined[1:])
    for joined, rest in ((one, other), (other, one)):
        if joined[0] == "and":
            return any(_exclude(part, rest) for part in joined[1:])
    if one == negated(other):
        return True
    if one[1] != other[1] or not {one[0], other[0]} <= _COMPARISONS.keys():
        return False
    try:
        return _leaves_no_value(one, other) or _leaves_no_value(other, one)
    except TypeError:
        return False


def _leaves_no_value(one: Condition, other: Condition) -> bool:
    if one[0] in ("=", "in"):
        values = one[2] if one[0] == "in" else [one[2]]
        return not any(_COMPARISONS[other[0]](value, other[2]) for value in values)
    if one[0] in ("<", "<=") and other[0] in (">", ">="):
        return bool(one[2] < other[2] or (one[2] == other[2] and (one[0], other[0]) != ("<=", ">=")))
    return False


def _joined(one: Period, other: Period) -> Period | None:
    """The period that both make up, if they overlap or touch."""
    starts, ends = ([at for at in pair if at is not None] for pair in ((one.start, other.start), (one.end, other.end)))
    if one.column != other.column or (starts and ends and max(starts) > min(ends)):
        return None
    start, end = min(starts) if len(starts) == 2 else None, max(ends) if len(ends) == 2 else None
    return Period(one.column, start, end, one.nulls or other.nulls)


def _merged(portions: Iterable[Portion]) -> list[Portion]:
    """Oldest first. Portions under one rule become one, so a file is listed once however often it was trained on."""
    merged: list[Portion] = []
    for new in portions:
        kept = []
        for old in merged:
            period = _joined(old.period, new.period) if old.period and new.period else None
            same_rule = old.share == new.share and (period or old.period == new.period)
            if not same_rule or (old.files is None) != (new.files is None):
                kept.append(old)
            elif old.condition == new.condition:
                files = None if new.files is None else sorted({*(old.files or []), *new.files})
                new = replace(new, period=period, files=files, tables=sorted({*old.tables, *new.tables}))
            elif old.files and (new.condition is None or _exclude(old.condition, negated(new.condition))):
                # The new filter lets through all that the old one did, as when a cutoff moves on each day.
                kept.append(replace(old, files=sorted(set(old.files).difference(new.files or []))))
            else:
                kept.append(old)
        merged = [*(one for one in kept if one.files != [] or one.period), new]
    return merged


def find_manifest(storage: Storage, dataset_uri: str | None) -> Manifest | None:
    """None for a dataset that was pruned."""
    if dataset_uri and Store.containing(storage, dataset_uri, "datasets") and storage.stat(dataset_uri):
        return Dataset.open(storage, dataset_uri).record
    return None


def _recorded(storage: Storage, record: CheckpointMetadata) -> list[Portion] | None:
    uri = record.training_rows_uri
    store = Store.containing(storage, uri, "uploads") if uri else None
    document = store.read(uri, _KIND) if store and uri else None
    return [from_json(Portion, portion) for portion in document["portions"]] if document else None


def _trained_on(storage: Storage, record: CheckpointMetadata | None) -> list[Portion]:
    """The rows that a model was trained on. If an earlier release did not record them, they are worked out from the
    datasets of the checkpoint and of its ancestors, as far as those still exist.
    """
    portions: list[Portion] = []
    while record:
        if (recorded := _recorded(storage, record)) is not None:
            return _merged([*recorded, *portions]) if portions else recorded
        if manifest := find_manifest(storage, record.dataset_uri):
            portions = _merged([*_training_split(manifest), *portions])
        elif record.recipe and _has_training_split(record.recipe):
            portions = _merged([_rule_of(record.recipe, "train", None), *portions])
        origin = record.warm_start or record.resume_from
        parent = Checkpoint.find(storage, origin) if origin else None
        record = parent.record if parent else None
    return portions


def _has_training_split(recipe: Recipe) -> bool:
    splitting = recipe.splitting
    return "train" in (splitting.by_time.starts if splitting.by_time else splitting.splits or {})


def describe_training(store: Store, dataset: Manifest | None, start: CheckpointMetadata | None) -> tuple[str, bytes]:
    """The URI and content of the document that a run's checkpoints name. It includes their ancestors' rows."""
    portions = _merged([*_trained_on(store.storage, start), *(_training_split(dataset) if dataset else [])])
    data = store.encode(_KIND, {"portions": [to_json(portion) for portion in portions]})
    return store.upload_uri(hashlib.sha256(data).hexdigest(), f"{_KIND}.json"), data


def _shared_files(trained: Portion, files: Sequence[SourceFile]) -> list[SourceFile]:
    """The files whose name or content was trained on.

    Files without rows, such as those with only a header, have equal contents too. So equal content counts only for a
    file that is not much smaller than the largest.
    """
    known, least = set(trained.files or []), max(file.size for file in files) / 10
    return [file for file in files if _name_key(file) in known or (file.size > least and _content_key(file) in known)]


def _why_hashed_alike(trained: Portion, asked: Portion, shared: Sequence[SourceFile], dataset: Manifest) -> str | None:
    ours, theirs = trained.share, asked.share
    assert ours and theirs
    if ours.rule != theirs.rule:
        return "the split rules differ from its training's, so the same sources are divided in another way"
    if max(ours.start, theirs.start) < min(ours.end, theirs.end):
        return "the shares in splits differ from its training's, which moves training rows into this split"
    if moved := sorted({*ours.moved} & {*(theirs.by_type or ())} | {*theirs.moved} & {*(ours.by_type or ())}):
        return f"the files have other types for {name_some(moved, 3)} than in training, which moves rows between splits"
    retyped = {*ours.typed} & {*(theirs.by_type or ()), *theirs.moved} | {*theirs.typed} & {*(ours.by_type or ())}
    if ours.columns and theirs.columns and (ours.columns != theirs.columns or retyped):
        known, layouts = set(trained.files or []), _layout_keys(dataset, shared)
        if rewritten := [file.name for file in shared if known.isdisjoint([_content_key(file), layouts[file.name]])]:
            return f"{name_some(rewritten, 3)} got other columns, which without split_hash_by divides the rows anew"
    return None


def _why_shared(trained: Portion, asked: Portion, files: Sequence[SourceFile], dataset: Manifest) -> str | None:
    if _exclude(trained.condition, asked.condition):
        return None
    if trained.period and asked.period and trained.period.column == asked.period.column:
        # A period's rows are the same in whichever files they are exported, as in a daily snapshot.
        overlap = trained.period.overlaps(asked.period)
        return f"it was trained on {trained.period}, and this split has {asked.period}" if overlap else None
    shared = _shared_files(trained, files)
    # A table's rows move to new files when it is compacted.
    same_table = not set(trained.tables).isdisjoint(asked.tables)
    if trained.share and asked.share:
        related = shared or same_table or trained.files is None
        return _why_hashed_alike(trained, asked, shared, dataset) if related else None
    if shared:
        return f"it was trained on rows of {name_some(sorted({file.name for file in shared}), 3)}"
    return "the table was divided by other split rules for its training" if same_table else None


def why_seen(
    storage: Storage, record: CheckpointMetadata | None, dataset_uri: str, dataset: Manifest, split: str
) -> str | None:
    """A sentence on why the model was trained on rows of this split, or None if nothing shows that it was."""
    if record and (record.dataset_uri, "train") == (dataset_uri, split):
        return "The split 'train' is the one that the model was trained on."
    for trained, (asked, files) in product(_trained_on(storage, record), _portions_of(dataset, split)):
        if cause := _why_shared(trained, asked, files, dataset):
            who = "The model, or one that it started from," if record and _has_origin(record) else "The model"
            return f"{who} has seen rows of the split {split!r}: {cause}."
    return None


def _has_origin(record: CheckpointMetadata) -> bool:
    return bool(record.warm_start or record.resume_from)
