"""Reading a shard from the store."""

import hashlib
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.protocol.errors import StoreError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import shard_files
from airflow_provider_rayxla.store.datasets.dataset import damaged_shard


def read_shard(storage: Storage, shard: Shard) -> pa.Table:
    """A shard, checked against the checksum in its name."""
    for _ in range(2):
        try:
            data = storage.read(shard.uri)
        except FileNotFoundError:
            raise damaged_shard(shard.uri) from None
        if f"/{hashlib.sha256(data).hexdigest()[:32]}." in shard.uri:
            return shard_files.decode(data)
    # The cache compares only sizes, so it would not notice this damage. Deleting the shard makes it rebuild the rows.
    with suppress(StoreError):
        storage.delete([shard.uri])
    raise damaged_shard(shard.uri)
