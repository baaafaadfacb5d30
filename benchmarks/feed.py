"""A shuffled epoch of 1M rows of 64 floats in batches of 256, and peak memory at ten times the rows."""

import shutil

import numpy as np

from airflow_provider_rayxla.cluster.preprocess import shard_writer
from airflow_provider_rayxla.protocol.dataset import Recipe, Request
from airflow_provider_rayxla.rows import columns
from airflow_provider_rayxla.store.datasets.cache import Cache, RecipeCache
from airflow_provider_rayxla.store.root import Store
from benchmarks.harness import report

SHARD_ROWS = 125_000


def datasets(store, *sizes):
    """Datasets of these numbers of shards, with 64 random floats in a row."""
    cache, random = RecipeCache(store, Recipe()), np.random.default_rng(0)
    written = [
        shard_writer.write_shard(
            cache, columns.from_batch({"x": random.random((SHARD_ROWS, 64), np.float32), "y": np.zeros(SHARD_ROWS)})
        )
        for _ in range(max(sizes))
    ]
    return [Cache(store).publish(Request(Recipe(), {}), {"train": written[:size]}) for size in sizes]


def run(bench):
    store = Store(bench.storage, bench.new_store())
    small, medium, large = datasets(store, 8, 16, 160)

    def epochs(dataset, count):
        shutil.rmtree(bench.folder / "node", ignore_errors=True)
        return bench.process("epochs.py", "feed", str(count), dataset.uri)

    ours, theirs = [], []
    with bench.cluster(cpus=4, object_store_bytes=2 << 30) as ray:
        for _ in range(bench.rounds):
            theirs.append(bench.process("epochs.py", "ray", "2", *small.files(), **ray.env))
            ours.append(epochs(small, 2))
    for epoch, (name, reach) in enumerate((("first", 2), ("warm", 10))):
        rates = ([run["rows_per_second"][epoch] / 1e6 for run in runs] for runs in (ours, theirs))
        report(f"Feed, {name} epoch", *rates, f"at least {reach}", unit="M rows/s")
    peaks = [epochs(dataset, 1) for dataset in (large, medium)]
    seconds = ([rows / peak["rows_per_second"][0]] for rows, peak in zip((20e6, 2e6), peaks, strict=True))
    report("Feed, first epoch at 20M rows and at 2M", *seconds, "about 10")
    for kind in ("own", "mapped"):
        report(
            f"Feed, peak {kind} memory at 20M rows and at 2M",
            *([peak[kind] / 1e6] for peak in peaks),
            "level",
            unit="MB",
        )
    bench.remove(store.root)
