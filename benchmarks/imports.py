"""What importing the operators adds to a DAG file that has imported `airflow.sdk`."""

from benchmarks.harness import ASTRO, report

SCRIPT = """
import json, time, psutil
from airflow.sdk import DAG
memory, start = psutil.Process().memory_info().rss, time.perf_counter()
from {} import *
print(json.dumps([1000 * (time.perf_counter() - start), (psutil.Process().memory_info().rss - memory) / 1e6]))
"""


def run(bench):
    ours, theirs = [], []
    for _ in range(bench.rounds):
        theirs.append(bench.process("-c", SCRIPT.format("ray_provider.operators"), PYTHONPATH=str(ASTRO)))
        ours.append(bench.process("-c", SCRIPT.format("airflow_provider_rayxla")))
    for index, (what, unit) in enumerate((("time", "ms"), ("memory", "MB"))):
        report(f"Import, {what}", *([run[index] for run in runs] for runs in (ours, theirs)), "at most 0.1", unit=unit)
