"""One pass of Ray Data with the same join, window and split. Planes are shuffled in buckets, which is far quicker than
`map_groups` on each."""

import sys

import numpy as np
import pandas as pd
import ray
from ray.data.context import ShuffleStrategy
from transforms import weekly

source, weather_source, output, buckets = sys.argv[1:]
weather = ray.put(ray.data.read_parquet(weather_source).to_pandas().astype({"origin": str}).sort_values("time_hour"))


def joined(table):
    flights, reports = table.to_pandas().sort_values("time_hour", kind="stable"), ray.get(weather)
    flights = pd.merge_asof(
        flights, reports.astype({"time_hour": flights.time_hour.dtype}), on="time_hour", by="origin"
    )
    return flights.assign(bucket=pd.util.hash_array(flights.tailnum.to_numpy(object)) % int(buckets))


def prepare(table):
    flights = table.to_pandas().sort_values(["tailnum", "time_hour", "id"], ignore_index=True)
    return {**weekly(flights), "split": np.where(flights.id % 10, "train", "val")}


ray.data.DataContext.get_current().shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
rows = ray.data.read_parquet(source).map_batches(joined, batch_format="pyarrow", batch_size=None)
rows.groupby("bucket").map_groups(prepare, batch_format="pyarrow").write_parquet(output, partition_cols=["split"])
