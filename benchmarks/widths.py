"""Time at ten times the columns and the joined rows, and for one file among many. All runs are in this process."""

import logging
from unittest import mock

import numpy as np
import pandas as pd

from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.data_checks import project
from benchmarks.harness import report, timed

SPLITS = {"train": 0.8, "val": 0.2}


def columns(bench, count):
    from tests.support.predicting import Models

    (preprocess, _, source), times = project(bench), {}
    rows = pd.DataFrame(np.random.default_rng(0).random((200, count))).add_prefix("c")
    for format, data in (("parquet", rows.to_parquet(index=False)), ("csv", rows.to_csv(index=False).encode())):
        bench.storage.write(uri := f"{source}/rows.{format}", data)
        times[f"from {format}"] = timed(preprocess, source=uri, splits=SPLITS)
    checkpoint = Models(project(bench)[0]).train(f"{source}/rows.parquet", "f.assign(x=f.c0)")
    predictor = checkpoint.predictor(feature_columns=list(rows)[:-1])
    return times | {"a predictor's first call": timed(predictor.predict, rows)}


def joined_rows(bench, count):
    (preprocess, _, source), keys = project(bench), np.random.default_rng(0).permutation(count)
    bench.storage.write(f"{source}/rows.parquet", pd.DataFrame({"key": keys[: count // 10]}).to_parquet())
    bench.storage.write(f"{source}/table.parquet", pd.DataFrame({"key": keys, "value": keys / 2}).to_parquet())
    joins = [{"source": f"{source}/table.parquet", "on": "key"}]
    return {"cold": timed(preprocess, source=f"{source}/rows.parquet", joins=joins)}


def one_among_many(bench):
    preprocess, _, source = project(bench)
    in_parallel(lambda n: bench.storage.write(f"{source}/{2 * n:05}.csv", b"a,b\n%d,2\n" % n), range(999))
    cold = timed(preprocess, source=source)
    bench.storage.write(f"{source}/00999.csv", b"a,b\n7,2\n")
    return timed(preprocess, source=source), cold


def run(bench):
    logging.disable(logging.WARNING)
    with mock.patch("airflow_provider_rayxla.cluster.runtime.driver.print", create=True):
        columns(bench, 10)  # pays for the imports
        for measure, size, unit in ((columns, 500, "columns"), (joined_rows, 200_000, "joined rows")):
            small, large = ([measure(bench, count) for _ in range(bench.rounds)] for count in (size, 10 * size))
            for key in small[0]:
                what = f"Growth from {size:,} to {10 * size:,} {unit}, {key}"
                report(what, *([times[key] for times in rounds] for rounds in (large, small)), "at most 10")
        new, cold = zip(*(one_among_many(bench) for _ in range(bench.rounds)), strict=True)
        report("One new file in the middle of 999 tiny ones, against a cold run", new, cold, "none")
