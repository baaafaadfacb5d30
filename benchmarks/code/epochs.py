"""Rows per second in each epoch: `epochs.py feed <epochs> <dataset>` or `epochs.py ray <epochs> <file>...`"""

import json
import sys
import threading
import time

import psutil
import torch

BATCH = 256
kind, count, *uris = sys.argv[1:]


def feed():
    from airflow_provider_rayxla import open_dataset
    from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
    from airflow_provider_rayxla.usercode.batching import Batching

    loader = TrainingFeed(open_dataset(uris[0]), "train", BATCH, 1, Batching(0, 0))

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


def watch_memory():
    """From a thread, since the peak may come before the first batch."""
    while True:
        memory = psutil.Process().memory_info()
        peak.update(own=max(peak["own"], memory.rss - memory.shared), mapped=max(peak["mapped"], memory.shared))
        time.sleep(0.05)


epoch, rates, peak = {"feed": feed, "ray": ray_data}[kind](), [], {"own": 0, "mapped": 0}
threading.Thread(target=watch_memory, daemon=True).start()
for number in range(int(count)):
    start, rows = time.perf_counter(), 0
    for batch in epoch(number):
        assert isinstance(batch["x"], torch.Tensor) and batch["x"].shape == (BATCH, 64)
        rows += BATCH
    rates.append(rows / (time.perf_counter() - start))
print(json.dumps({"rows_per_second": rates, **peak}))
