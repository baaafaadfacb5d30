"""Rows per second in each epoch: `epochs.py <loader> <floats or pictures> <processes> <epochs> <where>...`"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pictures
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

kind, content, processes, count, *uris = sys.argv[1:]
BATCH = {"floats": 256, "pictures": 64}[content]
OPTIONS = {"batch_size": BATCH, "num_workers": int(processes), "drop_last": True}
RNG = np.random.default_rng(0)


def feed():
    from airflow_provider_rayxla import open_dataset
    from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
    from airflow_provider_rayxla.usercode.batching import Batching

    collate = pictures.collate if content == "pictures" else None
    loader = TrainingFeed(open_dataset(uris[0]), "train", BATCH, 1, Batching(0, 0, collate))
    loader.collate_workers = int(processes)

    def epoch(number):
        loader.position = lambda: (number, 0)
        return loader

    return epoch


def ray_data():
    """Read once into the object store, then shuffled by block and in a local buffer, as Ray's guide advises."""
    import pyarrow as pa
    import ray

    ray.init(log_to_driver=False)
    # Its workers are started before the clock is, since a real job would have them already.
    ray.data.range(8).map_batches(lambda batch: batch).materialize()
    held = []

    def as_tensor(table):
        from ray.data.extensions import ArrowTensorArray

        x = table["x"].combine_chunks().flatten().to_numpy().reshape(-1, 64)
        return pa.table({"x": ArrowTensorArray.from_numpy(x), "y": table["y"]})

    def epoch(number):
        if not held:
            held.append(ray.data.read_parquet(uris).map_batches(as_tensor, batch_format="pyarrow").materialize())
        rows = held[0].randomize_block_order(seed=number)
        return rows.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=50_000, drop_last=True, device="cpu")

    return epoch


def decoded(row):
    return {"x": pictures.augmented(row["jpeg"], RNG), "y": row["y"]}


def lit():
    from litdata.streaming import downloader

    # The local S3 server has no TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    from litdata import StreamingDataLoader, StreamingDataset

    where = {"endpoint_url": os.environ["BENCH_ENDPOINT"], "region_name": os.environ["AWS_DEFAULT_REGION"]}
    transform = decoded if content == "pictures" else None
    rows = StreamingDataset(uris[0], uris[1], shuffle=True, storage_options=where, transform=transform)
    loader = StreamingDataLoader(rows, **OPTIONS)
    return lambda number: loader


class Files(Dataset):
    """One file for each picture, or one mapped array of all the floats."""

    def __init__(self, path):
        self.rows = sorted(path.iterdir()) if path.is_dir() else np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return decoded({"jpeg": row.read_bytes(), "y": 0}) if content == "pictures" else {"x": np.array(row), "y": 0.0}


def local():
    loader = DataLoader(Files(Path(uris[0])), shuffle=True, **OPTIONS)
    return lambda number: loader


def watch_memory():
    """From a thread, since the peak may come before the first batch."""
    while True:
        memory = psutil.Process().memory_info()
        peak.update(own=max(peak["own"], memory.rss - memory.shared), mapped=max(peak["mapped"], memory.shared))
        time.sleep(0.05)


epoch = {"feed": feed, "ray": ray_data, "litdata": lit, "local": local}[kind]()
rates, peak = [], {"own": 0, "mapped": 0}
threading.Thread(target=watch_memory, daemon=True).start()
for number in range(int(count)):
    start, rows = time.perf_counter(), 0
    for batch in epoch(number):
        assert isinstance(batch["x"], torch.Tensor) and len(batch["x"]) == BATCH
        rows += BATCH
    rates.append(rows / (time.perf_counter() - start))
print(json.dumps({"rows_per_second": rates, **peak}))
