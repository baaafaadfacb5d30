"""What a prediction costs its driver at ten times the rows, as parts and as a single file."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import report

ROWS = 250_000


def dataset(bench, store, files):
    from airflow_provider_rayxla import RayPreprocessOperator

    for index in range(files):
        values = np.random.default_rng(index).random(ROWS * 16, np.float32)
        table = pa.table({"id": np.arange(ROWS) + index * ROWS, "x": pa.FixedSizeListArray.from_arrays(values, 16)})
        pq.write_table(table, buffer := io.BytesIO(), use_dictionary=False)
        bench.storage.write(f"s3://raw/parts/{files}/{index}.parquet", buffer.getvalue())
    return bench.operator(RayPreprocessOperator, store=store, source=f"s3://raw/parts/{files}")


def new_driver(since):
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:3] == ["-m", "airflow_provider_rayxla.cluster"] and process.pid not in since:
                return process
    return None


def predict(bench, **arguments):
    """The driver's peak resident memory, and all that it wrote to files, its log included: both are the kernel's."""
    from airflow_provider_rayxla import RayXLAPredictOperator

    before, driver, started = set(psutil.pids()), None, time.perf_counter()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(bench.operator, RayXLAPredictOperator, **arguments)
        while not job.done():
            if driver := driver or new_driver(before):
                with suppress(psutil.Error, OSError, IndexError):
                    peak = Path(f"/proc/{driver.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    memory, written = int(peak) * 1024, driver.io_counters().write_chars
            time.sleep(0.1 if driver else 0.5)
    seconds, result = time.perf_counter() - started, job.result()
    files = sorted(entry.uri for entry in bench.storage.list(f"{result['predictions_uri']}/p"))
    ids = [pq.read_table(pa.py_buffer(bench.storage.read(uri)), columns=["id"])["id"] for uri in files]
    assert np.array_equal(np.concatenate(ids), np.arange(result["rows"]))
    bench.remove(result["predictions_uri"])
    return {("the driver's peak memory", "MB"): memory / 1e6, ("its disk", "MB"): written / 1e6, ("time", "s"): seconds}


def run(bench):
    from airflow_provider_rayxla import RayXLATrainOperator

    store, cases = bench.new_store(), list(product((False, True), (1, 10)))
    shared = {"store": store, "device": "cpu", "global_batch_size": 8192}
    with bench.cluster():
        data = {files: dataset(bench, store, files) for files in (1, 10)}
        training = {"model": "embedding:Embedding", "dataset": data[1], "trainer_kwargs": {"max_steps": 1}}
        shared |= {"checkpoint": bench.operator(RayXLATrainOperator, **training, **shared), "keep_columns": "id"}
        rounds = [
            {(single, n): predict(bench, dataset=data[n], single_file=single, **shared) for single, n in cases}
            for _ in range(bench.rounds)
        ]
    for single, (what, unit) in product((False, True), rounds[0][cases[0]]):
        small, large = ([measured[single, n][what, unit] for measured in rounds] for n in (1, 10))
        reach = "at most 10" if single or unit == "s" else "level"
        report(
            f"Prediction, single_file={single}, {10 * ROWS:,} against {ROWS:,} rows, {what}", large, small, reach, unit
        )
    bench.remove("s3://raw/parts")
