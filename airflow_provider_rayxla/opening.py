"""Open what the operators stored, from a task, a notebook or a service."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.checkpoints import checkpoint, reading
from airflow_provider_rayxla.models import export, loading
from airflow_provider_rayxla.protocol import periods
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Reference
from airflow_provider_rayxla.store.root import Store

if TYPE_CHECKING:
    from airflow_provider_rayxla.models.predictor import Predictor


class Checkpoint(checkpoint.Checkpoint):
    def download(self, path: str | Path) -> Path:
        """Write the file that stock Lightning would have saved at `path`, or in it if that is a folder.

        That needs torch if the checkpoint is sharded or holds objects.
        """
        return reading.download(self, Path(path))

    def load_model(self, *, allow_changed_model: bool = False) -> Any:
        """The model on the CPU, in evaluation mode, built from the code and arguments that it was trained with.

        This runs the archived code, so open only checkpoints from a store that you trust.
        """
        record = self.own_record()
        if record.script and record.predictor:
            raise ConfigurationError(
                f"{record.model} is not run again, since it has a predictor class. Use predictor(), or pass what "
                "download() gives to the model's load_from_checkpoint."
            )
        return loading.load_model(self, verifies=not allow_changed_model)

    def predictor(
        self,
        *,
        batch_size: int | None = None,
        feature_columns: str | Sequence[str] | None = None,
        allow_changed_model: bool = False,
        join_sources: Sequence[str | Sequence[str] | None] | None = None,
        allow_unmatched_rows: bool = False,
        skip_row_schema: bool = False,
    ) -> Predictor:
        """The model on the CPU with its own preparation of raw rows. It too runs the archived code.

        The model gets `batch_size` rows at a time, which is the `global_batch_size` of its training unless it is given.
        `feature_columns` are the raw columns that a prediction needs, in place of those that were recorded.
        `join_sources` has another place for each joined table, or None where it is as in training.
        """
        from airflow_provider_rayxla.models.predictor import Predictor  # This imports torch and pandas.

        return Predictor(
            self,
            batch_size,
            feature_columns,
            verifies=not allow_changed_model,
            join_sources=join_sources,
            allow_unmatched_rows=allow_unmatched_rows,
            skip_row_schema=skip_row_schema,
        )

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model into a new folder, which `open_checkpoint` and MLflow open without the store."""
        return export.export(self, folder)


def open_dataset(
    dataset_uri: str | Mapping[str, Any], *, aws_conn_id: str | None = None, gcp_conn_id: str | None = None
) -> Dataset:
    """The dataset at a URI, or the one that a task's result names. Without a connection, credentials are ambient."""
    uri = dataset_uri if isinstance(dataset_uri, str) else dataset_uri["dataset_uri"]
    return Dataset.open(_storage(aws_conn_id, gcp_conn_id), uri)


def open_checkpoint(
    checkpoint_uri: str | os.PathLike[str] | Mapping[str, Any],
    *,
    store: str | os.PathLike[str] | None = None,
    as_of: str | date | None = None,
    aws_conn_id: str | None = None,
    gcp_conn_id: str | None = None,
) -> Checkpoint:
    """The checkpoint at a URI, in a task's result, in an exported folder, or that an alias names in `store`.

    For an alias such as `delay@production`, that is its latest version, unless the name has one, as in
    `delay@production:3`, or `as_of` gives a time. Without a connection, credentials are ambient.
    """
    uri = checkpoint_uri["checkpoint_uri"] if isinstance(checkpoint_uri, Mapping) else os.fspath(checkpoint_uri)
    return open_in(_storage(aws_conn_id, gcp_conn_id), uri, store, as_of)


def open_in(storage: Storage, uri: str, store: str | os.PathLike[str] | None, as_of: str | date | None) -> Checkpoint:
    is_alias = store is not None and "@" in uri and "/" not in uri
    if not is_alias and "://" not in uri and os.path.isdir(uri):  # noqa: PTH112
        uri = export.checkpoint_in(Path(uri))
    elif "@" not in uri and "://" not in uri and not uri.startswith("/"):
        raise ConfigurationError(
            f"There is no exported model {uri!r} in {Path.cwd()}. Name a checkpoint by its URI or its absolute path."
        )
    instant = None if as_of is None else periods.read_instant("as_of", as_of)
    if "@" in uri and "/" not in uri and store is None:
        raise ConfigurationError(f"{uri} is an alias. Say where it is, as in store='s3://bucket/prefix'.")
    if reference := Reference.parse(Store(storage, os.fspath(store or "/")), uri, instant):
        if (found := reference.find()) is None:
            raise reference.missing()
        uri = found.checkpoint_uri
    return Checkpoint.open(storage, uri)


def _storage(aws_conn_id: str | None, gcp_conn_id: str | None) -> Storage:
    if aws_conn_id is None and gcp_conn_id is None:
        return Storage()
    from airflow_provider_rayxla.hooks.store import StoreConnection  # This needs Airflow, which a notebook may lack.

    return StoreConnection(aws_conn_id, gcp_conn_id).storage
