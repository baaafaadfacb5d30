"""Preprocessing the `cache` benchmark's rows from one Parquet file, against the same rows in 100 files."""

import os

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.cache import FILES, OPTIONS, upload_source
from benchmarks.harness import report, timed


def run(bench):
    from airflow_provider_rayxla import RayPreprocessOperator

    many, one, path = "s3://raw/large/many", "s3://raw/large/one.parquet", bench.folder / "one.parquet"
    upload_source(bench, many)
    tables = (pq.read_table(pa.py_buffer(bench.storage.read(f"{many}/{n:03}.parquet"))) for n in range(FILES))
    table = pa.concat_tables(tables)
    # Row groups of about 128 MB, as Spark writes them.
    pq.write_table(table, path, row_group_size=len(table) // 8 + 1, use_dictionary=False)
    del table
    bench.storage.upload(path, one)
    times = {many: [], one: []}
    with bench.cluster(cpus=os.cpu_count(), object_store_bytes=4 << 30):
        for _ in range(bench.rounds):
            for source, found in times.items():
                store = bench.new_store()
                found.append(timed(bench.operator, RayPreprocessOperator, store=store, source=source, **OPTIONS))
                bench.remove(store)
    report(f"One file of {path.stat().st_size / 1e9:.2f} GB, against {FILES}", times[one], times[many], "at most 1.2")
    path.unlink()
    bench.remove("s3://raw/large")
