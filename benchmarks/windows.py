"""A year of daily files of flights, joined with the weather, with a 7-day window for each plane."""

import os
import threading
from datetime import timedelta

import numpy as np
import pandas as pd
import psutil

from airflow_provider_rayxla.local.flights import table_path
from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.harness import report, timed

# The real year has 334,000 flights with a known plane. It is repeated with other planes.
COPIES = 10


def upload(bench, source, copies, *, skewed=False):
    """Returns the last day's two files, which are left out."""
    flights = pd.read_csv(table_path("flights.csv.zip"), parse_dates=["time_hour"]).dropna(subset="tailnum")
    weather = pd.read_csv(table_path("weather.csv"), parse_dates=["time_hour"])

    def of_day(item):
        (month, day), rows = item
        rows = pd.concat([rows.assign(tailnum=rows.tailnum + f"-{n}") for n in range(copies)], ignore_index=True)
        rows["id"] = np.arange(len(rows)) + (month * 100 + day) * 10**6
        if skewed:
            rows.loc[::3, "tailnum"] = "unknown"
        return f"{source}/flights/{month:02}-{day:02}.parquet", rows.to_parquet()

    files = dict(map(of_day, flights.groupby(["month", "day"])))
    for (month, day), rows in weather.groupby(["month", "day"]):
        rows = rows[["origin", "time_hour", "temp", "wind_speed"]]
        files[f"{source}/weather/{month:02}-{day:02}.parquet"] = rows.to_parquet(index=False)
    last = {uri: files.pop(uri) for uri in (f"{source}/flights/12-31.parquet", f"{source}/weather/12-30.parquet")}
    in_parallel(lambda item: bench.storage.write(*item), files.items())
    return last, sum(map(len, files.values()))


def with_peak(function):
    """The seconds, and the most memory of its own that any of Ray's workers had, in MB."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.5):
            for process in psutil.Process().children(recursive=True):
                try:
                    if process.name().startswith("ray::"):
                        memory = process.memory_info()
                        peak[0] = max(peak[0], memory.rss - memory.shared)
                except psutil.Error:
                    continue

    (watcher := threading.Thread(target=watch)).start()
    try:
        return timed(function), peak[0] / 1e6
    finally:
        done.set()
        watcher.join()


def preprocess(bench, store, source, processed):
    from airflow_provider_rayxla import RayPreprocessOperator

    result = bench.operator(
        RayPreprocessOperator,
        store=store,
        source=f"{source}/flights/",
        joins=[{"source": f"{source}/weather/", "on": "origin", "as_of": "time_hour"}],
        group_by="tailnum",
        order_by="time_hour",
        lookback=timedelta(days=7),
        transform="transforms:weekly",
        splits={"train": 0.9, "val": 0.1},
        split_hash_by="id",
    )
    assert result["files_processed"] == processed, result


def cold(bench, source, store=None):
    return with_peak(lambda: preprocess(bench, store or bench.new_store(), source, 364))


def run(bench):
    source, times = "s3://raw/windows", {name: [] for name in ("by hand", "cold", "one new day")}
    last, size = upload(bench, source, COPIES)
    with bench.cluster(cpus=os.cpu_count(), object_store_bytes=4 << 30):
        for _ in range(bench.rounds):
            store, tables = bench.new_store(), (f"{source}/flights", f"{source}/weather")
            times["by hand"].append(timed(bench.script, "windows_by_hand.py", *tables, bench.new_store(), size >> 22))
            times["cold"].append(cold(bench, source, store))
            in_parallel(lambda item: bench.storage.write(*item), last.items())
            # The weather of 30 December arrives late, so that day's flights are processed again.
            times["one new day"].append(timed(preprocess, bench, store, source, 2))
            bench.storage.delete(list(last))
        what = f"Windows, {COPIES / 3:.1f}M rows in {size / 1e6:.0f} MB"
        report(f"{what}, cold", [seconds for seconds, _ in times["cold"]], times["by hand"], "at most 1.2")
        report(f"{what}, one new day", times["one new day"], times["by hand"], "at most 0.15")
        for name, copies, skewed in (
            ("a tenth of the rows", COPIES // 10, False),
            ("a third in one group", COPIES, True),
        ):
            upload(bench, f"{source}-other", copies, skewed=skewed)
            other = [cold(bench, f"{source}-other")]
            for at, unit in enumerate(("s", "MB")):
                ours, usual = ([pair[at] for pair in pairs] for pairs in (other, times["cold"]))
                report(f"{what}, cold, with {name}", ours, usual, "none", unit)
