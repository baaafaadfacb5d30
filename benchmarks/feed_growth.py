"""The feed's first epoch at 2M and 20M rows, against only downloading the same shards to the node's disk."""

import shutil

from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.root import Store
from benchmarks.feed import SHARD_ROWS, epochs, floats, publish
from benchmarks.harness import report, timed


def download(bench, dataset):
    shutil.rmtree(folder := bench.folder / "node", ignore_errors=True)
    folder.mkdir(mode=0o700)
    return timed(in_parallel, lambda uri: bench.storage.download(uri, folder / uri[-40:]), dataset.files(), 4)


def run(bench):
    store = Store(bench.storage, bench.new_store())
    for shards in (16, 160):
        dataset, rows = publish(store, train=floats(shards)), shards * SHARD_ROWS
        bare, runs = zip(
            *((download(bench, dataset), epochs(bench, dataset, 1)) for _ in range(bench.rounds)), strict=True
        )
        report(f"Feed, first epoch of {rows:,} rows", [rows / run["rows_per_second"][0] for run in runs], bare, "level")
        for kind, reach in (("own", "level"), ("mapped", "the node's cache")):
            report(f"The same, peak {kind} memory", [run[kind] / 1e6 for run in runs], None, reach, unit="MB")
    bench.remove(store.root)
