"""Epochs of 12,000 JPEGs of 160 by 160 pixels, decoded and augmented by two processes."""

import io

import numpy as np
import pyarrow as pa
from PIL import Image

from airflow_provider_rayxla.store.root import Store
from benchmarks import loaders
from benchmarks.feed import publish

PICTURES, IN_A_SHARD = 12_000, 3_000


def picture(random):
    smooth = Image.fromarray(random.integers(256, size=(20, 20, 3), dtype=np.uint8)).resize((160, 160), Image.BICUBIC)
    smooth.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def run(bench):
    random, folder, store = np.random.default_rng(0), bench.folder / "pictures", Store(bench.storage, bench.new_store())
    files = [picture(random) for _ in range(PICTURES)]
    folder.mkdir()
    for index, data in enumerate(files):
        (folder / f"{index:05d}.jpg").write_bytes(data)
    table = pa.table({"jpeg": files, "y": np.zeros(PICTURES, np.int64)})
    dataset = publish(store, train=[table.slice(at, IN_A_SHARD) for at in range(0, PICTURES, IN_A_SHARD)])
    loaders.compare(bench, "pictures", 2, dataset, folder)
    bench.remove(store.root)
