"""A published dataset: a manifest that lists Parquet shards by split."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.protocol.codec import digest, from_json
from airflow_provider_rayxla.protocol.dataset import Column, Manifest, Shard
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.protocol.profiles import Profile
from airflow_provider_rayxla.protocol.statistics import Statistics
from airflow_provider_rayxla.protocol.tables import SourceVersion
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets import profiles
from airflow_provider_rayxla.store.datasets.states import decode_state
from airflow_provider_rayxla.store.root import Store

if TYPE_CHECKING:
    import pyarrow as pa


class Dataset:
    """What `RayPreprocessOperator` made. It never changes."""

    def __init__(self, store: Store, uri: str, record: Manifest) -> None:
        self.store = store
        self.uri = uri
        self.record = record

    @classmethod
    def open(cls, storage: Storage, uri: str) -> Dataset:
        store = Store.containing(storage, uri, "datasets")
        manifest = store.read(uri, "dataset") if store else None
        if store is None or manifest is None:
            raise ConfigurationError(
                f"There is no dataset at {uri!r}. Pass the result of a RayPreprocessOperator; "
                "if the dataset was pruned, run that task again."
            )
        return cls(store, uri, profiles.with_added(store, uri, from_json(Manifest, manifest)))

    @property
    def splits(self) -> list[str]:
        return list(self.record.splits)

    @property
    def columns(self) -> dict[str, Column]:
        return dict(self.record.columns)

    @property
    def statistics(self) -> dict[str, Statistics] | None:
        return self.record.statistics

    def raw_statistics(self, split: str | None = None, source: str | None = None) -> Profile:
        """The statistics of the raw rows: all of them, or those of one split, of one source file, or both."""
        if (index := profiles.read_index(self.store.storage, self.record.profiles_uri)) is None:
            raise ConfigurationError(f"{self.uri} has no statistics of its raw rows. Run its task again.")
        if split is not None:
            self.shards(split)
        if not (files := [file for file in index.files if source in (None, file.name)]):
            raise ConfigurationError(f"The dataset has no source file {source!r}.")
        return profiles.Reader(self.store.storage).of(files, split)

    @property
    def state_uri(self) -> str | None:
        return self.record.state_uri

    @property
    def source_version(self) -> SourceVersion:
        return self.record.source_version

    @property
    def state(self) -> Any:
        """What `fit` returned, or None."""
        return decode_state(self.store.storage.read(self.state_uri), self.state_uri) if self.state_uri else None

    def shards(self, split: str) -> list[Shard]:
        if split not in self.record.splits:
            raise ConfigurationError(f"The dataset has no split {split!r}; it has {self.splits}. See {self.uri}.")
        return list(self.record.splits[split])

    def files(self, split: str = "train") -> list[str]:
        """The URIs of a split's Parquet files, in the order of their sources."""
        return [shard.uri for shard in self.shards(split)]

    def rows(self, split: str = "train") -> int:
        return sum(shard.rows for shard in self.shards(split))

    def local_folder(self, training: Dataset | None = None) -> Path:
        """Download the dataset to this machine, with a folder for each split: `train/00000.parquet` and so on.

        If `training` is given, the split `train` is taken from that dataset instead, as is any that this one lacks.
        """
        splits = {split: one.files(split) for one in (training or self, self) for split in one.splits}
        splits |= {"train": training.files("train")} if training and "train" in training.splits else {}

        def fill(folder: Path) -> None:
            def fetch(item: tuple[str, Path]) -> None:
                try:
                    self.store.storage.download(*item)
                except FileNotFoundError:
                    raise damaged_shard(item[0]) from None

            for split, uris in splits.items():
                (folder / split).mkdir()
                files = enumerate(uris)
                in_parallel(fetch, [(uri, folder / split / f"{index:05d}.parquet") for index, uri in files], threads=8)

        return node_cache.made_once("datasets", digest(splits), fill)

    def to_arrow(self, split: str = "train") -> pa.Table:
        """A whole split, in memory."""
        import pyarrow as pa

        from airflow_provider_rayxla.store.datasets import shard_files

        def read(uri: str) -> pa.Table:
            try:
                return shard_files.decode(self.store.storage.read(uri))
            except (FileNotFoundError, pa.ArrowInvalid):
                raise damaged_shard(uri) from None

        tables = in_parallel(read, self.files(split), threads=4)
        return pa.concat_tables(tables) if tables else pa.table({name: [] for name in self.columns})


def damaged_shard(uri: str) -> StoreError:
    return StoreError(f"The shard {uri} is missing or damaged. Clear the preprocessing task to rebuild it.")
