"""Requests, bytes and memory after years of daily runs, at a size and at ten times it. Counts need only one round."""

import uuid
from unittest import mock

import numpy as np

from airflow_provider_rayxla.pruning.removal import prune
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.store.root import Store
from benchmarks.growth import peak_megabytes
from benchmarks.harness import report
from tests.support.checkpoints import promote, publish
from tests.support.counting import CountingStorage

# An index is written again after so many new documents.
CYCLE = 8


class Project:
    """Sources in S3, a store in a folder, and the operator with its job in this process."""

    def __init__(self, bench):
        from tests.support.preprocessing import Preprocessor

        name = uuid.uuid4().hex[:8]
        self.bench, self.source, self.storage = bench, f"s3://raw/years/{name}", CountingStorage(bench.s3.client)
        self.store = Store(self.storage, str(bench.folder / name))
        self.preprocess = Preprocessor(bench.s3, self.store.root, bench.folder)
        self.preprocess.storage = self.storage

    def add(self, names, rows=1):
        def put(name):
            values = np.random.default_rng(list(name.encode())).integers(10**8, 10**9, rows)
            self.bench.storage.write(f"{self.source}/{name}", "\n".join(["x", *map(str, values)]).encode())

        in_parallel(put, names)

    def run(self):
        return self.storage.counts(lambda: self.preprocess(source=self.source))


def mean(costs):
    return {
        ("requests", ""): sum(cost["requests"] for cost in costs) / len(costs),
        **{(kind, "KB"): sum(cost[kind] for cost in costs) / len(costs) / 1e3 for kind in ("read", "written")},
    }


def new_file(bench, days):
    project, costs = Project(bench), []
    # As if each day's file were large enough for a part of its own.
    with mock.patch.multiple(parts, _MOST_FILES=1, _SMALLEST_BUILD=1):
        project.add(f"{day:05}.csv" for day in range(days))
        for day in range(days, days + 2 + CYCLE):
            project.add([f"{day:05}.csv"])
            costs.append(project.run())
    return mean(costs[2:])


def promotion(bench, versions):
    store, costs = Project(bench).store, []
    for number in range(versions + CYCLE):
        uri = publish(store, store.uri(f"runs/{number}/checkpoints/0001-000001-step-1.ckpt"))
        costs.append(store.storage.counts(lambda uri=uri: promote(store, uri)))
    return mean(costs[-CYCLE:])


def hit(bench, files):
    project = Project(bench)
    project.add(f"{number:06}.csv" for number in range(files))
    project.run()
    return mean([project.run()])


def between(bench, days):
    """Ten shops, each with a file of 80 KB a day."""
    project = Project(bench)
    for dates in (range(days), [days]):
        project.add(
            (f"shop={shop}/{np.datetime64('2026-01-01') + day}.csv" for shop in range(10) for day in dates), 8000
        )
        cost = project.run()
    return {("written", "KB"): cost["written"] / 1e3}


def pruning(bench, datasets):
    project = Project(bench)
    project.add(f"{number:06}.csv" for number in range(1000))
    manifest = project.store.read(project.preprocess(source=project.source)["dataset_uri"], "dataset")
    for number in range(datasets):
        project.store.publish(project.store.uri("datasets"), "dataset", {**manifest, "day": number})
    return {("peak allocation", "MB"): peak_megabytes(prune, project.store, 3600)}


def run(bench):
    for measure, size, what in (
        (new_file, 70, "One new file, by days before it"),
        (promotion, 70, "A promotion, by versions before it"),
        (hit, 1000, "A hit, by files"),
        (between, 10, "0.8 MB of files that sort between old ones, by days before them"),
        (pruning, 20, "Pruning, by kept datasets of 1,000 files"),
    ):
        small, large = measure(bench, size), measure(bench, 10 * size)
        for (name, unit), value in small.items():
            report(f"{what}, {10 * size:,} against {size:,}: {name}", [large[name, unit]], [value], "level", unit)
    bench.remove("s3://raw/years")
