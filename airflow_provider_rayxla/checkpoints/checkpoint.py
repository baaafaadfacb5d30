"""A checkpoint: a Lightning file or its shards, and beside it the metadata that makes it visible."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DamagedCheckpointError
from airflow_provider_rayxla.store.backends.base import file_sha256
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.states import decode_state
from airflow_provider_rayxla.store.root import Store

METADATA_SUFFIX = ".json"
# A sharded checkpoint's file has this suffix. Its large tensors are in a folder beside it.
SHARDED_SUFFIX = ".sharded"


def shard_uri(checkpoint_uri: str, name: str) -> str:
    return f"{checkpoint_uri.removesuffix(SHARDED_SUFFIX)}.shards/{name}"


def fetch_checked(storage: Storage, uri: str, target: Path, sha256: str | None) -> Path:
    try:
        storage.download(uri, target)
    except FileNotFoundError:
        raise DamagedCheckpointError(f"The checkpoint {uri} is gone.") from None
    if sha256 is not None and file_sha256(target) != sha256:
        raise DamagedCheckpointError(f"The checkpoint {uri} is damaged: its checksum does not match.")
    return target


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Metrics as strict JSON: scalar tensors become numbers, and NaN and infinity become None."""
    plain = {}
    for name, value in metrics.items():
        if hasattr(value, "shape") and math.prod(value.shape) == 1:
            value = value.item()
        if value is not None and not isinstance(value, numbers.Real):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise ConfigurationError(
                f"The metric {name!r} is a {type(value).__name__}{shape}, not a number. Log one scalar per name."
            )
        plain[name] = float(value) if value is not None and math.isfinite(value) else None
    return plain


class Checkpoint:
    """A `.ckpt` or `.sharded` file in a store. `record` is its metadata, or None if this provider did not write it."""

    def __init__(self, storage: Storage, uri: str, record: CheckpointMetadata | None) -> None:
        self.storage = storage
        self.uri = uri
        self.record = record

    @classmethod
    def find(cls, storage: Storage, uri: str) -> Self | None:
        if storage.stat(uri) is None:
            return None
        store = Store.containing(storage, uri, "runs")
        body = store.read(uri + METADATA_SUFFIX, "checkpoint") if store else None
        return cls(storage, uri, from_json(CheckpointMetadata, body) if body else None)

    @classmethod
    def open(cls, storage: Storage, uri: str) -> Self:
        checkpoint = cls.find(storage, uri)
        if checkpoint is None:
            raise ConfigurationError(f"There is no checkpoint at {uri}. Pass a training task's `checkpoint_uri`.")
        return checkpoint

    @classmethod
    def publish(cls, store: Store, path: Path, uri: str, record: CheckpointMetadata) -> Self:
        """Upload the file and then its metadata. A run ignores a file that has no metadata, so it never sees half of
        one.
        """
        record = replace(record, size=record.size + path.stat().st_size, sha256=file_sha256(path))
        store.storage.upload(path, uri)
        store.write(uri + METADATA_SUFFIX, "checkpoint", to_json(record))
        return cls(store.storage, uri, record)

    def own_record(self) -> CheckpointMetadata:
        if self.record is None:
            raise ConfigurationError(
                f"{self.uri} has no metadata beside it, so its model's class is unknown. "
                "Use a checkpoint that RayXLATrainOperator wrote, or load it with MyModel.load_from_checkpoint."
            )
        return self.record

    @property
    def metadata(self) -> Json:
        return to_json(self.record) if self.record else {}

    @property
    def state(self) -> Any:
        """The fitted state of the dataset that the model was trained on, or None."""
        uri = self.record.state_uri if self.record else None
        return decode_state(self.storage.read(uri), uri) if uri else None

    def fetch(self, path: Path) -> Path:
        """Copy the file at `uri` as it is, and check it against its checksum."""
        return fetch_checked(self.storage, self.uri, path, self.record.sha256 if self.record else None)
