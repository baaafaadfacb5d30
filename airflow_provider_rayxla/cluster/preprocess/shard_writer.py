"""Writing Parquet shards into the cache."""

import hashlib

import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.statistics.measuring import measure
from airflow_provider_rayxla.protocol.codec import digest, from_json, to_json
from airflow_provider_rayxla.store.datasets import shard_files
from airflow_provider_rayxla.store.datasets.cache import RecipeCache
from airflow_provider_rayxla.store.datasets.parts import PartShard

SHARD_BYTES = 32 << 20


def write_shard(cache: RecipeCache, table: pa.Table) -> PartShard:
    data = shard_files.encode(table)
    uri = cache.shard_uri(hashlib.sha256(data).hexdigest())
    cache.store.storage.write(uri, data)
    schema = columns.encode_schema(table.schema)
    return PartShard(uri, len(table), len(data), table.nbytes, schema, columns.describe(table), measure(table))


def _widened_uri(cache: RecipeCache, shard: PartShard, schema: str) -> str:
    return f"{cache.folder}/widened/{digest([shard.uri.rpartition('/')[2], schema])}.json"


def find_widened(cache: RecipeCache, shards: list[PartShard], schema: str) -> list[PartShard | None]:
    known = cache.documents("widened", "shard")
    bodies = (known.get(_widened_uri(cache, shard, schema)) for shard in shards)
    return [from_json(PartShard, body) if body else None for body in bodies]


def widen(cache: RecipeCache, shard: PartShard, schema: str) -> PartShard:
    """A copy of a shard in the schema of its dataset. Readers such as DuckDB force all files into the first one's."""
    table = columns.conform(read_shard(cache.store.storage, shard), columns.decode_schema(schema))
    widened = write_shard(cache, table)
    cache.store.write(_widened_uri(cache, shard, schema), "shard", {**to_json(widened), "original": shard.uri})
    return widened


class ShardWriter:
    """Collects the rows of one split, in order, into shards of a bounded size."""

    def __init__(self, cache: RecipeCache, *, optional_columns: bool) -> None:
        self.cache, self.optional_columns = cache, optional_columns
        self.shards: list[PartShard] = []
        self._waiting: list[tuple[str, pa.Table]] = []
        self._bytes = 0

    def add(self, source: str, table: pa.Table) -> None:
        for piece in columns.slices(table, SHARD_BYTES):
            if self._bytes + piece.nbytes > SHARD_BYTES * 1.25:
                self.flush()
            self._waiting.append((source, piece))
            self._bytes += piece.nbytes

    def flush(self) -> None:
        if self._waiting:
            table = columns.concatenate(self._waiting, optional_columns=self.optional_columns)
            self.shards.append(write_shard(self.cache, table.combine_chunks()))
        self._waiting, self._bytes = [], 0
