"""A dataset of 1,000, 10,000 and 100,000 tiny files: cold, as a hit, and with one new file. One round takes long."""

from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.growth import peak_megabytes
from benchmarks.harness import report, timed


def files(bench, count):
    from airflow_provider_rayxla import RayPreprocessOperator

    def write(number):
        bench.storage.write(f"{arguments['source']}/{number:06}.csv", b"a,b\n%d,2\n" % number)

    def preprocess(expected):
        assert bench.operator(RayPreprocessOperator, **arguments)["cache"] == expected

    arguments = {"store": bench.new_store(), "source": f"s3://raw/many/{count}"}
    in_parallel(write, range(count))
    report(f"{count:,} files, cold", [timed(preprocess, "miss")], None, "linear")
    report(f"{count:,} files, a hit", [timed(preprocess, "hit") for _ in range(bench.rounds)], None, "linear")
    report(f"{count:,} files, the peak allocation of a hit", [peak_megabytes(preprocess, "hit")], None, "linear", "MB")
    write(count)
    report(f"{count:,} files, one new file", [timed(preprocess, "partial")], None, "linear")


def run(bench):
    with bench.cluster(cpus=2), bench.polling_every(1):
        for count in (1000, 10_000, 100_000):
            files(bench, count)
