"""What is known of each source file's keys and times, and what that means for the rows that the cache holds.

With joins or groups, a file's prepared rows depend on more than the file. Its *context* is a checksum of the rest: what
its rows match in the joined tables, and which files lie within its lookback. Cached rows are reused only in the same
context.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import accumulate, islice

from airflow_provider_rayxla.protocol.codec import digest, from_json, to_json
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import (
    READER_VERSION,
    Grouping,
    Recipe,
    Request,
    SourceFile,
    visible_period,
)
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.root import Store

# The first and the last of some times, in microseconds.
Span = list[int]

# As in `FileTimes`, tasks share one document, which keeps this many files of other requests.
_MOST_OTHERS = 20_000


@dataclass(frozen=True)
class Outline:
    """One whole source file. The objects in `keys` and `groups` hold other files' rows too, each with its file's id."""

    # With a lookback, the stretches of time in which it has rows, and the objects with the hashes of its groups.
    spans: list[Span] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    # With joins, the objects with its distinct keys, and a checksum of what those match in the version `tables`.
    keys: list[str] = field(default_factory=list)
    matched: int = 0
    tables: str = ""

    def __add__(self, other: "Outline") -> "Outline":
        """Combine two stretches of a file."""
        spans, matched = sorted(self.spans + other.spans), (self.matched + other.matched) % 2**64
        return Outline(spans, self.groups + other.groups, self.keys + other.keys, matched, other.tables)


class OutlineIndex:
    """The stored outlines for a request's way of reading, joining and grouping, by the files' `whole_id`."""

    def __init__(self, store: Store, request: Request, raw: list[RawColumn]) -> None:
        recipe, preparation = request.recipe, request.recipe.preparation
        names = preparation.key_columns
        key = digest(
            [
                keys.recipe_key(store, Recipe(recipe.reading, null_values=recipe.null_values)),
                [[join.rule for join in preparation.joins], preparation.grouping and to_json(preparation.grouping)],
                [[column.name, column.type] for column in raw if column.name in names],
                READER_VERSION,
            ]
        )
        self.store, self.folder, self._uri = (
            store,
            store.uri("cache", key),
            store.uri("index", "outlines", f"{key}.json"),
        )
        self.sizes = {entry.uri: entry.size for entry in store.storage.list(f"{self.folder}/shards/")}
        stored = (read_entry(store, self._uri, "outlines") or {}).get("files", {})
        found = {id: from_json(Outline, body) for id, body in stored.items()}
        refreshed = {file.whole_id for file in (*request.files, *request.history) if request.refresh}
        self.known = {
            id: outline
            for id, outline in found.items()
            if id not in refreshed and all(uri in self.sizes for uri in (*outline.keys, *outline.groups))
        }

    def save(self, own: Mapping[str, Outline]) -> None:
        """Of two jobs that write at once, one loses its entries. Those files are then read again."""
        others = islice((pair for pair in self.known.items() if pair[0] not in own), _MOST_OTHERS)
        self.store.write(self._uri, "outlines", {"files": {id: to_json(one) for id, one in (*own.items(), *others)}})


def put_object(store: Store, folder: str, data: bytes) -> str:
    uri = f"{folder}/shards/{hashlib.sha256(data).hexdigest()[:32]}.parquet"
    store.storage.write(uri, data)
    return uri


def whole_files(request: Request) -> list[SourceFile]:
    """Each of the request's files once, with all its rows."""
    return list({file.whole_id: replace(file, period=None) for file in (*request.files, *request.history)}.values())


class _Spans:
    """Weighted spans of time, for finding the total weight of those that overlap another."""

    def __init__(self, weighted: Iterable[tuple[Span, int]]) -> None:
        listed = list(weighted)
        by_first, by_last = (sorted((span[end], weight) for span, weight in listed) for end in (0, 1))
        self._firsts, self._lasts = ([time for time, _ in pairs] for pairs in (by_first, by_last))
        self._begun, self._ended = ([0, *accumulate(weight for _, weight in pairs)] for pairs in (by_first, by_last))

    def overlapping(self, first: int, last: int) -> int:
        return self._begun[bisect_right(self._firsts, last)] - self._ended[bisect_left(self._lasts, first)]


def contexts(request: Request, outlines: Mapping[str, Outline], raw: list[RawColumn]) -> dict[str, str]:
    """The context of each file of the dataset, by its id."""
    grouping = request.recipe.preparation.grouping
    joined = [[c.name, c.type, c.null_form, c.categories] for c in raw if c.join is not None]
    if grouping is None:
        return {file.id: digest([joined, outlines[file.whole_id].matched]) for file in request.files}
    entries: dict[str, list[SourceFile]] = {}
    for file in (*request.files, *request.history):
        entries.setdefault(file.whole_id, []).append(file)
    weights = {
        id: int(digest([id, outlines[id].matched, astuple(visible_period(own))]), 16) for id, own in entries.items()
    }
    # A prediction gets all of its history, so that its features are exactly those that a service gives with it.
    if grouping.lookback is None or request.recipe.predicting:
        history = sorted(file.id for file in request.history)
        return dict.fromkeys((file.id for file in request.files), digest([joined, sum(weights.values()), history]))
    spans, back = _Spans((span, weights[id]) for id in entries for span in outlines[id].spans), grouping.lookback
    return {
        file.id: digest(
            [joined, [spans.overlapping(first - back, last) for first, last in outlines[file.whole_id].spans]]
        )
        for file in request.files
    }


def files_around(
    wanted: Sequence[SourceFile], others: Sequence[SourceFile], outlines: Mapping[str, Outline], grouping: Grouping
) -> tuple[list[SourceFile], list[SourceFile]]:
    """Those of `others` that are read to prepare the `wanted` files, and the earlier ones that are not.

    Twice the lookback is read, so that real rows can show whether the transform reaches beyond it.
    """
    if grouping.lookback is None:
        return list(others), []
    own = [span for file in wanted for span in outlines[file.whole_id].spans]
    reach = _Spans(([first - 2 * grouping.lookback, last], 1) for first, last in own)
    latest = max((last for _, last in own), default=None)
    near, earlier = [], []
    for file in others:
        spans = outlines[file.whole_id].spans
        if any(reach.overlapping(*span) for span in spans):
            near.append(file)
        elif latest is not None and any(first < latest for first, _ in spans):
            earlier.append(file)
    return near, earlier
