"""What importing the operators adds to a DAG file that has imported `airflow.sdk`."""

import airflow_provider_rayxla
from benchmarks.harness import ASTRO, report

OPERATORS = ", ".join(name for name in airflow_provider_rayxla.__all__ if name.endswith(("Operator", "Sensor")))
SCRIPT = """
import json, time, psutil
from airflow.sdk import DAG
memory, start = psutil.Process().memory_info().rss, time.perf_counter()
{}
print(json.dumps([1000 * (time.perf_counter() - start), (psutil.Process().memory_info().rss - memory) / 1e6]))
"""


def run(bench):
    ours, theirs = [], []
    for _ in range(bench.rounds):
        theirs.append(bench.process("-c", SCRIPT.format("import ray_provider.operators"), PYTHONPATH=str(ASTRO)))
        ours.append(bench.process("-c", SCRIPT.format(f"from airflow_provider_rayxla import {OPERATORS}")))
    for index, (what, unit) in enumerate((("time", "ms"), ("memory", "MB"))):
        report(f"Import, {what}", *([run[index] for run in runs] for runs in (ours, theirs)), "at most 0.05", unit=unit)
