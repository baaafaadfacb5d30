"""Time and memory at ten times the slices, steps and log size. `feed_growth` has the rows, and `widths` the columns."""

import time
import tracemalloc

from benchmarks.evaluation import rows_file
from benchmarks.harness import report, timed


def peak_megabytes(function, *args, **kwargs):
    tracemalloc.start()
    function(*args, **kwargs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def slices(bench, count):
    from airflow_provider_rayxla import RayPreprocessOperator, RayXLAEvaluateOperator, RayXLATrainOperator

    source = {split: f"s3://raw/growth/slices-{count}/{split}.parquet" for split in ("train", "test")}
    for seed, (uri, rows) in enumerate(zip(source.values(), (1000, 100_000), strict=True)):
        bench.storage.write(uri, rows_file(rows, seed, count))
    shared = {"store": bench.new_store()}
    shared |= {"dataset": bench.operator(RayPreprocessOperator, source=source, **shared), "device": "cpu"}
    training = {"model": "models:Classifier", "global_batch_size": 256, "trainer_kwargs": {"max_epochs": 1}}
    trained = bench.operator(RayXLATrainOperator, **training, **shared)
    return {
        ("time", "s"): timed(bench.operator, RayXLAEvaluateOperator, checkpoint=trained, slice_by="region", **shared)
    }


def steps(bench, count):
    run = bench.process("many_steps.py", bench.new_store(), count)
    return {("time", "s"): run["seconds"], ("worker's memory", "MB"): run["memory"], ("XCom", "KB"): run["progress"]}


def log(bench, megabytes):
    flood = f"import time\nfor i in range({megabytes * 5000}): print(i, 'x' * 192)\ntime.sleep(2)"
    cpu = time.process_time()
    memory = peak_megabytes(bench.script, "-c", flood)
    return {("the watcher's CPU", "s"): time.process_time() - cpu, ("its peak allocation", "MB"): memory}


def compare(bench, measure, size, unit):
    small, large = measure(bench, size), measure(bench, 10 * size)
    for key in small:
        what = f"Growth from {size:,} to {10 * size:,} {unit}, {key[0]}"
        report(what, [large[key]], [small[key]], "at most 10", unit=key[1])


def run(bench):
    with bench.cluster(cpus=2), bench.polling_every(1):
        for measure, size, unit in ((slices, 20, "slices"), (steps, 500, "steps"), (log, 20, "MB of log")):
            compare(bench, measure, size, unit)
