"""Preprocessing 1 GB in 100 Parquet files: cold, with one new file, and as a hit."""

import os

import numpy as np
import pandas as pd

from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.harness import report, timed

FILES, ROWS = 100, 37_000
OPTIONS = {"transform": "transforms:featurize", "splits": {"train": 0.9, "val": 0.1}, "split_hash_by": "id"}


def source_file(index):
    random = np.random.default_rng(index)
    frame = pd.DataFrame(random.normal(size=(ROWS, 64)).astype(np.float32), columns=[f"f{n}" for n in range(64)])
    words = np.array([f"Word{n}" for n in range(5000)], object)[random.integers(0, 5000, (3, ROWS))]
    frame = frame.assign(id=np.arange(ROWS) + index * ROWS, text=words[0] + " " + words[1] + ", " + words[2])
    return frame.to_parquet(use_dictionary=False)


def upload_source(bench, source):
    in_parallel(lambda index: bench.storage.write(f"{source}/{index:03}.parquet", source_file(index)), range(FILES), 2)


def run(bench):
    from airflow_provider_rayxla import RayPreprocessOperator

    source, tiny = "s3://raw/cache", "s3://raw/tiny"
    upload_source(bench, source)
    size = sum(entry.size for entry in bench.storage.list(f"{source}/"))
    in_parallel(lambda index: bench.storage.write(f"{tiny}/{index:04}.csv", b"a,b\n%d,2\n" % index), range(1000))
    times = {name: [] for name in ("by hand", "cold", "one new file", "hit")}

    def preprocess(expected, **arguments):
        assert bench.operator(RayPreprocessOperator, **arguments)["cache"] == expected

    with bench.cluster(cpus=os.cpu_count(), object_store_bytes=4 << 30):
        for _ in range(bench.rounds):
            store, output = bench.new_store(), bench.new_store()
            times["by hand"].append(timed(bench.script, "preprocess_by_hand.py", source, output))
            times["cold"].append(timed(preprocess, "miss", store=store, source=source, **OPTIONS))
            bench.storage.write(f"{source}/new.parquet", source_file(FILES))
            times["one new file"].append(timed(preprocess, "partial", store=store, source=source, **OPTIONS))
            times["hit"].append(timed(preprocess, "hit", store=store, source=source, **OPTIONS))
            bench.storage.delete([f"{source}/new.parquet"])
            for prefix in (store, output):
                bench.remove(prefix)
        store = bench.new_store()
        preprocess("miss", store=store, source=tiny)
        hits = [timed(preprocess, "hit", store=store, source=tiny) for _ in range(bench.rounds)]
    for name, reach in (("cold", 1.2), ("one new file", 0.25), ("hit", 0.05)):
        report(f"Cache, {size / 1e9:.2f} GB, {name}", times[name], times["by hand"], f"at most {reach}")
    report("Cache, hit on 1,000 files", hits, None, "under 2 s")
    bench.remove(source)
