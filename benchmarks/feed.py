"""A shuffled epoch of 1M rows of 64 floats in batches of 256."""

import shutil

import numpy as np

from airflow_provider_rayxla.cluster.preprocess import shard_writer
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.schema.arrays import to_numpy
from airflow_provider_rayxla.protocol.dataset import Recipe, Request
from airflow_provider_rayxla.store.datasets.cache import Cache, RecipeCache
from airflow_provider_rayxla.store.root import Store
from benchmarks import loaders
from benchmarks.harness import report

SHARD_ROWS = 125_000


def publish(store, **splits):
    """A dataset with these tables as its shards."""
    cache = RecipeCache(store, Recipe())
    written = {split: [shard_writer.write_shard(cache, table) for table in tables] for split, tables in splits.items()}
    return Cache(store).publish(Request(Recipe(), {}), written)


def floats(shards, rows=SHARD_ROWS, seed=0):
    random = np.random.default_rng(seed)
    return (
        columns.from_batch({"x": random.random((rows, 64), np.float32), "y": np.zeros(rows)}) for _ in range(shards)
    )


def epochs(bench, dataset, count):
    shutil.rmtree(bench.folder / "node", ignore_errors=True)
    return bench.process("epochs.py", "feed", "floats", 0, count, dataset.uri)


def run(bench):
    store = Store(bench.storage, bench.new_store())
    small = publish(store, train=floats(8))

    ours, theirs = [], []
    with bench.cluster(cpus=4, object_store_bytes=2 << 30) as ray:
        for _ in range(bench.rounds):
            theirs.append(bench.process("epochs.py", "ray", "floats", 0, 2, *small.files(), **ray.env))
            ours.append(epochs(bench, small, 2))
    for epoch, (name, reach) in enumerate((("first", 2), ("warm", 10))):
        rates = ([run["rows_per_second"][epoch] / 1e6 for run in runs] for runs in (ours, theirs))
        report(f"Feed, {name} epoch", *rates, f"at least {reach}", unit="M rows/s")
    # These loaders take a row at a time, so a quarter of the rows is plenty.
    few = publish(store, train=floats(2))
    np.save(bench.folder / "floats.npy", to_numpy(few.to_arrow()["x"].combine_chunks()))
    loaders.compare(bench, "floats", 0, few, bench.folder / "floats.npy")
    bench.remove(store.root)
