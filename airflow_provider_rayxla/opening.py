"""Open what the operators stored, from a task, a notebook or a service."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models import checkpoints
from airflow_provider_rayxla.usercode import loading


class Checkpoint(checkpoints.Checkpoint):
    def load_model(self) -> Any:
        """The model on the CPU, in evaluation mode, built from the code and arguments that it was trained with.

        This runs the archived code, so open only checkpoints from a store that you trust.
        """
        return loading.load_model(self)


def open_dataset(dataset_uri: str | Mapping[str, Any], *, aws_conn_id: str | None = None) -> Dataset:
    """The dataset at a URI, or the one that a task's result names. Without `aws_conn_id`, credentials are ambient."""
    uri = dataset_uri if isinstance(dataset_uri, str) else dataset_uri["dataset_uri"]
    return Dataset.open(_storage(aws_conn_id), uri)


def open_checkpoint(checkpoint_uri: str | Mapping[str, Any], *, aws_conn_id: str | None = None) -> Checkpoint:
    """The checkpoint at a URI, or the one in a task's result. Without `aws_conn_id`, credentials are ambient."""
    uri = checkpoint_uri if isinstance(checkpoint_uri, str) else checkpoint_uri["checkpoint_uri"]
    return Checkpoint.open(_storage(aws_conn_id), uri)


def _storage(aws_conn_id: str | None) -> Storage:
    if aws_conn_id is None:
        return Storage()
    from airflow_provider_rayxla.hooks.store import StoreConnection  # needs Airflow, which a notebook may lack

    return StoreConnection(aws_conn_id).storage
