"""The units of a prediction's work, and the Parquet file that each becomes."""

import math
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.statistics.profiling import profile_of
from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.protocol.profiles import Profile
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# Ranges of rows, each as a shard with a start and a stop.
Piece = list[tuple[Shard, int, int]]


@dataclass(frozen=True)
class Written:
    """What a worker tells the driver about a file of predictions. `schema` is the file's Parquet schema, encoded."""

    uri: str
    rows: int
    size: int
    schema: str
    # The `Profile` of what the model returned, as JSON.
    profile: str = ""


def cut(dataset: Dataset, workers: int, *, all_at_once: bool = False) -> list[Piece]:
    """Shards in source order, cut up if there are too few of them to keep every worker busy."""
    shards = [shard for split in dataset.splits for shard in dataset.shards(split)]
    if all_at_once:
        return [[(shard, 0, shard.rows) for shard in shards]]
    most = math.ceil(sum(shard.rows for shard in shards) / workers)
    return [[(shard, start, min(shard.rows, start + most))] for shard in shards for start in range(0, shard.rows, most)]


def write(storage: Storage, uri: str, table: pa.Table) -> Written:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    data = sink.getvalue()
    storage.write(uri, data.to_pybytes())
    return Written(uri, len(table), data.size, columns.encode_schema(pq.read_schema(data)))


def profile_output(predictions: pa.Table, keep_columns: list[str]) -> Profile:
    return profile_of(predictions.select([name for name in predictions.column_names if name not in keep_columns]))


def profile_files(storage: Storage, uris: list[str], keep_columns: list[str]) -> list[Profile]:
    files = (pq.ParquetFile(pa.py_buffer(storage.read(uri))) for uri in uris)
    return [profile_output(pa.table(batch), keep_columns) for file in files for batch in file.iter_batches()]
