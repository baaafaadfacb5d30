"""A data check: finding the statistics that its arguments name, comparing them, and wording the outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.seen_rows import find_manifest
from airflow_provider_rayxla.data.statistics.checking import Anomaly, Chart, Check, is_among
from airflow_provider_rayxla.planning.arguments import Arguments, as_names, as_uri, literal, unset
from airflow_provider_rayxla.protocol.dataset import Manifest
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store.backends.storage import check_uri, in_parallel
from airflow_provider_rayxla.store.datasets import profiles
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.profiles import Index
from airflow_provider_rayxla.store.datasets.verdicts import Verdicts, is_named
from airflow_provider_rayxla.store.models.aliases import Reference
from airflow_provider_rayxla.store.root import Store


@dataclass(frozen=True)
class Outcome:
    summary: str
    files_checked: int = 0
    anomalies: list[Anomaly] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)


class DataCheck:
    """`reads` collects the URIs and aliases that it opens."""

    def __init__(self, store: Store, given: Arguments, task: TaskRef) -> None:
        self.store, self.given, self.task, self.verdicts = store, given, task, Verdicts(store)
        self.reads: list[str] = []
        self._index_uri: str | None = None

    def _uri(self, name: str, keys: tuple[str, ...]) -> str | None:
        """The URI or alias that an argument is, or that a task's result has under one of the `keys`."""
        value: Any = literal(self.given[name])
        if isinstance(value, Mapping):
            # An evaluation of an alias that did not exist has a null in place of its checkpoint.
            value = next((value[key] for key in keys if key in value), value)
        if unset(value) and name == "reference":
            return None
        self.reads.append(uri := as_uri(name, value, keys[-1]))
        self.store.mark_used(uri)
        return uri

    def _data(self) -> Index:
        uri = self._uri("data", ("statistics_uri", "dataset_uri")) or ""
        is_index = check_uri(uri, "data").endswith("/profiles.json")
        self._index_uri = uri if is_index else Dataset.open(self.store.storage, uri).record.profiles_uri
        if (index := profiles.read_index(self.store.storage, self._index_uri)) is None:
            raise ConfigurationError(
                f"{uri} has no statistics of its raw rows, or they were pruned. Run its task again."
            )
        return index

    def _of_manifest(self, manifest: Manifest | None) -> Index | None:
        """Of an earlier release's dataset, it is at least known which files it had."""
        found = manifest and profiles.read_index(self.store.storage, manifest.profiles_uri)
        return found or (Index(profiles.listed(manifest.sources, {})) if manifest else None)

    def _of_checkpoint(self, uri: str) -> tuple[Index | None, str]:
        record = Checkpoint.open(self.store.storage, uri).own_record()
        found = profiles.read_index(self.store.storage, record.contract.profiles_uri if record.contract else None)
        found = found or self._of_manifest(find_manifest(self.store.storage, record.dataset_uri))
        return found, "the model has no record of its training files"

    def _reference(self, data: Index) -> tuple[Index | None, str]:
        """The reference, or None and why there is none."""
        uri = self._uri("reference", ("statistics_uri", "checkpoint_uri", "dataset_uri"))
        if uri is None and data.checkpoint_uri:
            return self._of_checkpoint(data.checkpoint_uri)
        if uri is None:
            earlier = profiles.read_index(self.store.storage, self.verdicts.last_passed(self.task))
            return earlier, "this task has not passed a dataset before"
        if alias := Reference.parse(self.store, uri, None):
            version = alias.find()
            return self._of_checkpoint(version.checkpoint_uri) if version else (None, f"{uri} does not exist")
        if check_uri(uri, "reference").endswith("/profiles.json"):
            return profiles.read_index(self.store.storage, uri), f"{uri} was pruned"
        if uri.endswith(".json"):
            return self._of_manifest(Dataset.open(self.store.storage, uri).record), ""
        return self._of_checkpoint(uri)

    def _accepted(self, data: Index) -> set[str]:
        accepted, files = self.verdicts.accepted(), list(filter(None, [*data.files, data.output]))
        for name in self.given.read("accept_files", as_names):
            named = [file for file in files if is_named(file.key, file.name, [name])]
            if len(named) > 1:
                raise ConfigurationError(
                    f"accept_files has {name!r}, which is the name of {len(named)} files, such as {named[0].name}. "
                    "Give more of the path, or the id."
                )
            for file in (file for file in named if file.key not in accepted):
                self.verdicts.accept(file.key, file.name)
                accepted.add(file.key)
        return accepted

    def _earlier_predictions(self, data: Index) -> list[Index]:
        home = Store.containing(self.store.storage, self._index_uri or "", "uploads") or self.store
        uris = profiles.predictions_of(home, data.checkpoint_uri or "")
        uris = uris[: uris.index(self._index_uri)] if self._index_uri in uris else uris
        return list(filter(None, in_parallel(lambda uri: profiles.read_index(self.store.storage, uri), uris)))

    def run(self) -> Outcome:
        data, ignored = self._data(), set(self.given.read("ignore", as_names))
        reference, why_none = self._reference(data)
        reader = profiles.Reader(self.store.storage)
        check = Check(reader, lambda name: not is_among(name, ignored), self._accepted(data), self.verdicts.flagged())
        new = len(data.files)
        if data.output:
            check.prediction(data, reference, self._earlier_predictions(data))
        elif reference:
            new = check.new_files(data, reference)
        found, reasons = check.found, dict[tuple[str, str], list[str]]()
        for anomaly in found.anomalies:
            reasons.setdefault((anomaly.id, anomaly.source), []).append(anomaly.reason)
        in_parallel(lambda item: self.verdicts.flag(*item[0], item[1]), reasons.items())
        if reasons:
            summary = f"{len(reasons)} of {len(found.checked)} new file(s) differ from those before them."
        elif found.checked:
            summary = f"{len(found.checked)} new file(s) are like those before them."
        elif reference is None:
            summary = f"There is no reference yet, since {why_none}, so nothing was checked."
        elif new and not any(file.places for file in reference.files) and new == len(data.files):
            summary = "The reference has no statistics, and none of its files is in the data, so nothing was checked."
        else:
            summary = "No file is new, or all new ones were accepted."
        return Outcome(summary, len(found.checked), found.anomalies, found.charts)

    def note_passed(self) -> None:
        """A task without a `reference` takes the dataset that it let through as its next one."""
        if self._index_uri and not self.given.has("reference"):
            self.verdicts.note_passed(self.task, self._index_uri)
