"""Where the profiles of source files are stored, and the index through which a dataset or a model finds them.

Each part of the cache has one document with its files' profiles. They are too large for the part itself, which every
run reads. An index lists the files of one dataset, and is kept for as long as a model that was trained on it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from airflow_provider_rayxla.protocol import profiles, statistics
from airflow_provider_rayxla.protocol.codec import digest, from_json, to_json
from airflow_provider_rayxla.protocol.dataset import WHOLE, Manifest, Request, SourceFile, visible_period
from airflow_provider_rayxla.protocol.errors import StoreError
from airflow_provider_rayxla.protocol.profiles import Profile
from airflow_provider_rayxla.protocol.statistics import Statistics
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.parts import Part
from airflow_provider_rayxla.store.root import Store

# By a file's id, and then by split.
Profiles = dict[str, dict[str, Profile]]

KEPT_PREDICTIONS = 28


@dataclass(frozen=True)
class Profiled:
    """One version of a source file, or the output of one prediction."""

    key: str
    name: str
    # The same for files with the same bytes.
    content: str
    # Each is the URI of a document, the file's id in that, and the split that lists it. There are none for a file of an
    # earlier release's dataset.
    places: list[list[str]] = field(default_factory=list)
    # Whether a split by time left some of its rows out.
    is_partial: bool = False


@dataclass(frozen=True)
class Index:
    files: list[Profiled]
    is_table: bool = False
    rows: int = 0
    # The rest is for a prediction. `columns` are the raw columns that its model needs.
    output: Profiled | None = None
    checkpoint_uri: str | None = None
    columns: list[str] = field(default_factory=list)


def put(store: Store, folder: str, by_file: Profiles) -> str:
    files = {id: {split: profile.to_json() for split, profile in own.items()} for id, own in by_file.items()}
    # Making URIs relative would visit every number, and there is none.
    return store.publish(f"{folder}/profiles", "profiles", {"files": files}, has_uris=False)


def _read(storage: Storage, uri: str, kind: str, folder: str) -> dict[str, object] | None:
    store = Store.containing(storage, uri, folder)
    return store.read(uri, kind) if store else None


class Reader:
    """Reads profiles, and keeps the documents that it used last."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.document = lru_cache(maxsize=64)(self._document)

    def _document(self, uri: str) -> Mapping[str, Mapping[str, dict[str, object]]]:
        if (body := _read(self.storage, uri, "profiles", "cache")) is None:
            raise StoreError(f"The statistics {uri} are gone. Run the preprocessing task once with refresh=True.")
        return body["files"]  # type: ignore[return-value]

    def by_split(self, uri: str, id: str) -> dict[str, Profile]:
        return {split: Profile.from_json(body) for split, body in self.document(uri)[id].items()}

    def of(self, files: Iterable[Profiled], split: str | None = None) -> Profile:
        """The files' rows together, or those of one split."""
        return profiles.merge(
            profile
            for file in files
            for uri, id, listed_in in file.places
            for own, profile in self.by_split(uri, id).items()
            if split in (None, listed_in if own == WHOLE else own)
        )


def summarize(by_file: Profiles) -> tuple[dict[str, Statistics], list[str]]:
    """A part's raw columns in brief, and which of them seem to be ids."""
    columns: dict[str, list[profiles.ColumnProfile]] = {}
    for profile in (profile for own in by_file.values() for profile in own.values()):
        for name, column in profile.columns.items():
            columns.setdefault(name, []).append(column)
    ids = [
        name
        for name, every in columns.items()
        if sum(column.known * (1 if column.looks_like_ids else -1) for column in every) > 0
    ]
    return {name: statistics.merge_column([column.moments for column in every]) for name, every in columns.items()}, ids


def summary_of(parts: Sequence[Part]) -> dict[str, Statistics] | None:
    """A dataset's raw columns in brief, with no values of ids."""
    merged = statistics.merge(part.raw_statistics for part in parts)
    votes = Counter[str]()
    for part in parts:
        for name, own in (part.raw_statistics or {}).items():
            votes[name] += (own.values - own.nulls) * (1 if name in part.ids else -1)
    return merged and {
        name: own if votes[name] <= 0 and not profiles.names_an_id(name) else Statistics(own.values, own.nulls)
        for name, own in merged.items()
    }


def listed(sources: Mapping[str, list[SourceFile]], documents: Mapping[str, str]) -> list[Profiled]:
    """`documents` has the URI of each file's profiles, by its id. A file in two splits by time is listed once."""
    entries: dict[str, list[tuple[str, SourceFile]]] = {}
    for split, files in sources.items():
        for file in files:
            entries.setdefault(file.whole_id, []).append((split, file))
    found = []
    for whole_id, own in entries.items():
        first, period = own[0][1], visible_period([file for _, file in own])
        # A file whose later rows were left out is new again when those are in.
        key = whole_id if period.end is None else digest([whole_id, period.end])
        places = [[documents[file.id], file.id, split] for split, file in own if file.id in documents]
        content, is_partial = (
            digest([first.size, first.version or first.name]),
            (period.start, period.end) != (None, None),
        )
        found.append(Profiled(key[:12], first.name, content[:12], places, is_partial))
    return found


def put_index(store: Store, index: Index) -> str:
    data = store.encode("profile-index", to_json(index))
    store.storage.write(uri := store.content_uri("uploads", data, "/profiles.json"), data)
    return uri


def index_of(store: Store, request: Request, parts: Sequence[Part]) -> str | None:
    """Store the index of a dataset that these parts make up. There is none unless they all have profiles."""
    if not parts or not all(part.profiles_uri for part in parts):
        return None
    documents = {file.id: part.profiles_uri or "" for part in parts for file in part.files}
    rows = sum(file.rows_read or 0 for part in parts for file in part.files)
    return put_index(store, Index(listed(request.sources, documents), bool(request.recipe.reading.tables), rows))


def _addition_uri(store: Store, dataset_uri: str) -> str:
    return store.uri("index", "profiles", dataset_uri.rpartition("/")[2])


def add_to(store: Store, dataset_uri: str, manifest: Manifest) -> None:
    """Give profiles to a dataset that was published without. It keeps the URI by which scores know it."""
    summary = {name: to_json(own) for name, own in (manifest.raw_statistics or {}).items()}
    body = {"uri": dataset_uri, "profiles_uri": manifest.profiles_uri, "raw_statistics": summary}
    store.write(_addition_uri(store, dataset_uri), "added-profiles", body)


def with_added(store: Store, dataset_uri: str, manifest: Manifest) -> Manifest:
    if manifest.profiles_uri or (body := store.read(_addition_uri(store, dataset_uri), "added-profiles")) is None:
        return manifest
    summary = {name: from_json(Statistics, own) for name, own in body["raw_statistics"].items()}
    return replace(manifest, profiles_uri=body["profiles_uri"], raw_statistics=summary)


def read_index(storage: Storage, uri: str | None) -> Index | None:
    body = _read(storage, uri, "profile-index", "uploads") if uri else None
    return from_json(Index, body) if body else None


def _predictions_uri(store: Store, checkpoint_uri: str) -> str:
    return store.uri("index", "predictions", f"{digest(store.relative(checkpoint_uri))}.json")


def predictions_of(store: Store, checkpoint_uri: str) -> list[str]:
    """The indexes of a model's latest predictions, oldest first."""
    return list((store.read(_predictions_uri(store, checkpoint_uri), "profile-list") or {}).get("indexes", []))


def add_prediction(
    store: Store, inputs: Index, output: Profile, name: str, checkpoint_uri: str, columns: list[str]
) -> str:
    """Record a prediction, and return its index. Of two that end at once, one may be missing among the earlier ones."""
    key = digest([store.relative(checkpoint_uri), [file.key for file in inputs.files]])
    place = [put(store, store.uri("cache", key), {key: {WHOLE: output}}), key, WHOLE]
    answers = Profiled(key[:12], name, key[:12], [place])
    uri = put_index(store, replace(inputs, output=answers, checkpoint_uri=checkpoint_uri, columns=columns))
    latest = list(dict.fromkeys([*predictions_of(store, checkpoint_uri), uri]))[-KEPT_PREDICTIONS - 1 :]
    store.write(_predictions_uri(store, checkpoint_uri), "profile-list", {"indexes": latest})
    return uri
