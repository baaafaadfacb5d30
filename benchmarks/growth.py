"""Time and memory at ten times the files, steps and log size. `feed` has ten times the rows."""

import time
import tracemalloc

from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.harness import report, timed


def peak_megabytes(function, *args, **kwargs):
    tracemalloc.start()
    function(*args, **kwargs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def files(bench, count):
    from airflow_provider_rayxla import RayPreprocessOperator

    arguments = {"store": bench.new_store(), "source": f"s3://raw/growth/{count}"}
    in_parallel(lambda n: bench.storage.write(f"{arguments['source']}/{n:05}.csv", b"a,b\n%d,2\n" % n), range(count))
    cold, hit = (timed(bench.operator, RayPreprocessOperator, **arguments) for _ in range(2))
    memory = peak_megabytes(bench.operator, RayPreprocessOperator, **arguments)
    return {("cold", "s"): cold, ("hit", "s"): hit, ("the task's peak allocation", "MB"): memory}


def steps(bench, count):
    run = bench.process("many_steps.py", bench.new_store(), count)
    return {("time", "s"): run["seconds"], ("worker's memory", "MB"): run["memory"], ("XCom", "KB"): run["progress"]}


def log(bench, megabytes):
    flood = f"import time\nfor i in range({megabytes * 5000}): print(i, 'x' * 192)\ntime.sleep(2)"
    cpu = time.process_time()
    memory = peak_megabytes(bench.script, "-c", flood)
    return {("the watcher's CPU", "s"): time.process_time() - cpu, ("its peak allocation", "MB"): memory}


def run(bench):
    with bench.cluster(cpus=2), bench.polling_every(1):
        files(bench, 1)  # pays for the imports
        for measure, size, unit in ((files, 1000, "files"), (steps, 500, "steps"), (log, 20, "MB of log")):
            small, large = measure(bench, size), measure(bench, 10 * size)
            for key in small:
                what = f"Growth from {size:,} to {10 * size:,} {unit}, {key[0]}"
                report(what, [large[key]], [small[key]], "at most 10", unit=key[1])
