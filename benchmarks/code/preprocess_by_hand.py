"""One streaming pass of Ray Data, with the same transform and a stable split."""

import sys

import numpy as np
import ray
from transforms import featurize


def prepare(table):
    columns = featurize(table.to_pandas())
    return {**columns, "split": np.where(columns["id"] % 10, "train", "test")}


source, output = sys.argv[1:]
rows = ray.data.read_parquet(source).map_batches(prepare, batch_format="pyarrow", batch_size=None)
rows.write_parquet(output, partition_cols=["split"])
