"""An alias such as `delay@production`: a numbered history whose last entry names the checkpoint in use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol import periods
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError, did_you_mean
from airflow_provider_rayxla.protocol.evidence import Comparison
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.store.folder_index import read_folder
from airflow_provider_rayxla.store.root import Store

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_ENTRY = re.compile(rf"({_NAME})/({_NAME})/\d{{8}}\.json")
_RACES = 100


@dataclass(frozen=True)
class Version:
    """One promotion or rollback."""

    version: int
    action: str
    checkpoint_uri: str
    previous_checkpoint_uri: str | None
    metric: str
    metric_mode: str
    metrics: dict[str, float | None]
    # `dataset_uri` and `split` say where `metrics` were measured.
    dataset_uri: str | None
    split: str | None
    # The logical date of the DAG run that trained the model.
    logical_date: str | None
    # The version to which a rollback from this one returns.
    parent: int | None
    # Whether promotions are blocked until a task passes `release_hold=True`.
    hold: bool = False
    # Lets the task that wrote this version recognize it on a retry.
    token: str = ""
    created_at: float = 0
    # The task that wrote this version.
    airflow: Json = field(default_factory=dict)
    # For a rollback, the version that it restored.
    returned_to: int | None = None
    # The tasks that trained and evaluated the model and prepared its data, where they are known.
    trained_by: Json | None = None
    evaluated_by: Json | None = None
    prepared_by: Json | None = None
    scoring: Scoring | None = None
    # If the model was trained on rows of `split` and was promoted with `allow_seen_rows`, this explains the overlap.
    seen_rows: str | None = None
    # False in versions written before release 0.3, where a `metric_mode` of "min" may only have been the default.
    direction_known: bool = False
    # The report of the evaluation that measured `metrics`.
    report_uri: str | None = None
    # The checks that the promotion made. Of many slices only the closest calls are here, and all at `comparisons_uri`.
    comparisons: list[Comparison] = field(default_factory=list)
    comparisons_uri: str | None = None
    # The curves, arguments and data that those three tasks showed at the promotion.
    snapshot_uri: str | None = None


def check_name(argument: str, value: str) -> str:
    if not re.fullmatch(_NAME, value):
        raise ConfigurationError(f"{argument} is {value!r}, but may hold only letters, digits, '_', '.' and '-'.")
    return value


def _count(uris: Iterable[str]) -> int:
    names = (uri.rpartition("/")[2] for uri in uris)
    return max((int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name)), default=0)


class Alias:
    """`models/<model>/<alias>/<version>.json`. An entry is created only if absent, so racing writers leave no gap."""

    def __init__(self, store: Store, model_name: str, name: str) -> None:
        self.store, self.model_name, self.name = store, check_name("model_name", model_name), check_name("alias", name)
        self.folder = store.uri("models", model_name, name)

    def __str__(self) -> str:
        return f"{self.model_name}@{self.name}"

    @classmethod
    def parse(cls, store: Store, text: str) -> Alias | None:
        match = re.fullmatch(f"({_NAME})@({_NAME})", text)
        return cls(store, match[1], match[2]) if match else None

    @classmethod
    def all(cls, store: Store) -> list[Alias]:
        prefix = store.uri("models", "")
        matches = (_ENTRY.fullmatch(entry.uri.removeprefix(prefix)) for entry in store.storage.list(prefix))
        return [cls(store, *names) for names in sorted({(match[1], match[2]) for match in matches if match})]

    def entry_uri(self, version: int) -> str:
        return f"{self.folder}/{version:08d}.json"

    def _decoded(self, version: int, data: bytes | None) -> Version:
        if data is None:
            raise StoreError(f"Version {version} of {self} is missing from {self.folder}. Restore it from a backup.")
        return from_json(Version, self.store.decode(data, self.entry_uri(version), "alias"))

    def current(self) -> Version | None:
        count = _count(entry.uri for entry in self.store.storage.list(f"{self.folder}/"))
        return self._decoded(count, self.store.storage.read(self.entry_uri(count))) if count else None

    def history(self, *, may_write: bool = False) -> list[Version]:
        files = read_folder(self.store.storage, self.folder, may_write=may_write)
        return [self._decoded(version, files.get(self.entry_uri(version))) for version in range(1, _count(files) + 1)]

    def append(self, decide: Callable[[Sequence[Version]], Version]) -> Version:
        """Append the entry that `decide` makes from the history. If another writer is faster, decide again.

        If `decide` returns an entry that is already in the history, nothing is written.
        """
        for _ in range(_RACES):
            history = self.history(may_write=True)
            self.store.prove_conditional_writes()
            entry = decide(history)
            uri = self.entry_uri(entry.version)
            if entry.version <= len(history) or self.store.create(uri, "alias", to_json(entry)):
                return entry
        raise StoreError(f"{self} kept changing while it was being written. Run the task again.")


@dataclass(frozen=True)
class Reference:
    """An alias now, or one `version` of it, or the version that was in use at the instant `as_of`."""

    alias: Alias
    version: int | None = None
    as_of: int | None = None

    @classmethod
    def parse(cls, store: Store, text: str, as_of: int | None = None) -> Reference | None:
        """Read `delay@production` or `delay@production:3`. Any other text, such as a URI, gives None."""
        name, colon, version = text.partition(":")
        alias = Alias.parse(store, name)
        if alias and colon and not re.fullmatch("[0-9]{1,8}", version):
            raise ConfigurationError(f"{text} must end in the number of a version, as in {alias}:3.")
        if as_of is not None and (alias is None or colon):
            raise ConfigurationError(f"as_of chooses a version of an alias, but {text} names one checkpoint already.")
        return cls(alias, int(version) if colon else None, as_of) if alias else None

    def __str__(self) -> str:
        if self.as_of is not None:
            return f"{self.alias} as of {periods.as_text(self.as_of)}"
        return str(self.alias) if self.version is None else f"{self.alias}:{self.version}"

    def find(self) -> Version | None:
        """None if nothing had been promoted by then. A number that is no version is an error."""
        if self.version is None and self.as_of is None:
            return self.alias.current()
        history = self.alias.history()
        if self.as_of is not None:
            return next((entry for entry in reversed(history) if entry.created_at * 1e6 <= self.as_of), None)
        if not history:
            raise self.missing()
        if found := [entry for entry in history if entry.version == self.version]:
            return found[0]
        raise ConfigurationError(f"There is no {self}: that alias has the versions 1 to {len(history)}.")

    def missing(self) -> ConfigurationError:
        alias = self.alias
        if history := alias.history():
            first = periods.as_text(round(history[0].created_at * 1e6))
            return ConfigurationError(f"There is no {self}: its first version was promoted at {first}.")
        near = did_you_mean(str(alias), map(str, Alias.all(alias.store)))
        return ConfigurationError(f"Nothing was promoted to {alias} in {alias.store.root}.{near}")
