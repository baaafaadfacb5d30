"""Datasets written straight into a store, for tests of what reads them."""

from airflow_provider_rayxla.cluster.preprocess import shard_writer
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.dataset import Recipe, Request
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.cache import Cache, RecipeCache
from airflow_provider_rayxla.store.root import Store


def make_dataset(root, rows_per_shard=1000, storage=None, state_uri=None, **splits):
    store, recipe = Store(storage or Storage(), str(root)), Recipe().with_state(state_uri)
    written = {}
    if state_uri and not store.storage.stat(state_uri):
        store.storage.write(state_uri, b"")
    for split, rows in splits.items():
        table = columns.from_batch(rows)
        pieces = (table.slice(start, rows_per_shard) for start in range(0, len(table), rows_per_shard))
        written[split] = [shard_writer.write_shard(RecipeCache(store, recipe), piece) for piece in pieces]
    return Cache(store).publish(Request(recipe, {}), written)
