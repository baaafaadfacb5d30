"""An epoch of 60 batches whose `collate` waits 100 ms, with four processes and with one."""

import time

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode.batching import Batching
from benchmarks.feed import publish
from benchmarks.harness import report, timed


def waiting(columns, **_):
    time.sleep(0.1)
    return columns


def run(bench):
    dataset = publish(Store(bench.storage, bench.new_store()), train=[pa.table({"x": np.arange(60 * 32)})])
    feed, seconds = TrainingFeed(dataset, "train", 32, 1, Batching(0, 0, waiting)), {4: [], 1: []}
    for _ in range(bench.rounds):
        for feed.collate_workers in seconds:
            seconds[feed.collate_workers].append(timed(list, feed))
    report("A collate that waits, 4 workers against 1", seconds[4], seconds[1], "at most 0.3")
