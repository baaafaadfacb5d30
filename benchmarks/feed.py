"""A shuffled epoch of 1M rows of 64 floats in batches of 256, and peak memory at ten times the rows."""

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


def run(bench):
    store = Store(bench.storage, bench.new_store())
    small, medium, large = (publish(store, train=floats(shards)) for shards in (8, 16, 160))

    def epochs(dataset, count):
        shutil.rmtree(bench.folder / "node", ignore_errors=True)
        return bench.process("epochs.py", "feed", "floats", 0, count, dataset.uri)

    ours, theirs = [], []
    with bench.cluster(cpus=4, object_store_bytes=2 << 30) as ray:
        for _ in range(bench.rounds):
            theirs.append(bench.process("epochs.py", "ray", "floats", 0, 2, *small.files(), **ray.env))
            ours.append(epochs(small, 2))
    for epoch, (name, reach) in enumerate((("first", 2), ("warm", 10))):
        rates = ([run["rows_per_second"][epoch] / 1e6 for run in runs] for runs in (ours, theirs))
        report(f"Feed, {name} epoch", *rates, f"at least {reach}", unit="M rows/s")
    peaks = [[epochs(dataset, 1) for _ in range(bench.rounds)] for dataset in (large, medium)]
    seconds = (
        [rows / run["rows_per_second"][0] for run in runs] for rows, runs in zip((20e6, 2e6), peaks, strict=True)
    )
    report("Feed, first epoch at 20M rows and at 2M", *seconds, "about 10")
    for kind, reach in (("own", "level"), ("mapped", "the node's cache")):
        megabytes = ([run[kind] / 1e6 for run in runs] for runs in peaks)
        report(f"Feed, peak {kind} memory at 20M rows and at 2M", *megabytes, reach, unit="MB")
    # These loaders take a row at a time, so a quarter of the rows is plenty.
    few = publish(store, train=floats(2))
    np.save(bench.folder / "floats.npy", to_numpy(few.to_arrow()["x"].combine_chunks()))
    loaders.compare(bench, "floats", 0, few, bench.folder / "floats.npy")
    bench.remove(store.root)
