"""Building one part of the cache, in a Ray Data task."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.cluster.preprocess.shard_writer import ShardWriter
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.protocol.dataset import Reading, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.rows import columns
from airflow_provider_rayxla.rows.keep_columns import carry
from airflow_provider_rayxla.rows.raw import RawReader
from airflow_provider_rayxla.rows.readers import format_of
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.datasets.cache import RecipeCache
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartFile
from airflow_provider_rayxla.store.datasets.states import decode_state
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building


def has_optional_columns(reading: Reading, files: Sequence[SourceFile]) -> bool:
    """In JSON a key may be absent from a whole file. In other formats a missing column is a mistake."""
    return any((file.format or reading.format or format_of(file.name)) == "jsonl" for file in files)


class Builder:
    """One per worker process, so that a transform class is built once and called for many parts."""

    def __init__(self, store: Store, recipe: Recipe, *, archived: bool) -> None:
        self.store, self.recipe, self.archived = store, recipe, archived
        self.cache = RecipeCache(store, recipe)
        self.reader = RawReader(store, recipe)
        self._loaded: dict[str, tuple[str, pa.Table]] = {}

    @cached_property
    def transform(self) -> Callable[[Any], Any] | None:
        preparation = self.recipe.preparation
        function = preparation.transform
        if self.archived and function and function.code_uri:
            folder = node_cache.unpacked_code(self.store.storage, function.code_uri)
            sys.path.insert(0, str(folder))
            os.chdir(folder)
        building.import_all(preparation.imports)
        if function is None:
            return None
        found = building.resolve(function.reference, "transform")
        uri = preparation.state_uri
        state = {"state": decode_state(self.store.storage.read(uri), uri)} if uri else {}
        if not inspect.isclass(found):
            return partial(found, **building.keywords_for(found, {**function.kwargs, **state}, "transform_kwargs", 1))
        # A class gets the state where it asks for it: once when it is built, or with every batch.
        at_start = state if "state" in inspect.signature(found).parameters else {}
        instance: Any = found(**building.keywords_for(found, {**function.kwargs, **at_start}, "transform_kwargs"))
        return partial(instance, **building.keywords_for(instance, {} if at_start else state, "the state", 1))

    def build(self, build: Build, refreshed_at: float) -> Part:
        optional = has_optional_columns(self.recipe.reading, build.files)
        writers: dict[str, ShardWriter] = {}
        files = []
        schemas: dict[str, int] = {}
        raw = self.reader.files(build.to_process)
        for file in build.files:
            counts: dict[str, int] = {}
            own: dict[str, pa.Schema] = {}
            read = [0]
            if file.id in build.copies:
                origin = build.origins[build.copies[file.id]]
                earlier = next(held for held in origin.files if held.id == file.id)
                pieces, read = self._copied(origin, earlier), [earlier.rows_read]
            else:
                pieces = self._processed(*next(raw), read)
            for split, table in pieces:
                counts[split] = counts.get(split, 0) + len(table)
                seen = (own.get(split, table.schema), table.schema)
                own[split] = columns.common_schema(((file.name, one) for one in seen), optional_columns=optional)
                writers.setdefault(split, ShardWriter(self.cache, optional_columns=optional)).add(file.name, table)
            places = {split: schemas.setdefault(columns.encode_schema(one), len(schemas)) for split, one in own.items()}
            files.append(PartFile(file.id, file.name, counts, read[0], build.stamps.get(file.id, refreshed_at), places))
        for writer in writers.values():
            writer.flush()
        part = Part(files, {split: writer.shards for split, writer in writers.items()}, list(schemas))
        self.cache.add_part(part)
        self._loaded.clear()
        return part

    def _processed(
        self, file: SourceFile, tables: Iterator[pa.Table], read: list[int]
    ) -> Iterator[tuple[str, pa.Table]]:
        """The transform sees one file and one split at a time, so a row's result never depends on other files."""
        for table in tables:
            read[0] += len(table)
            for split, rows in self.reader.split(table).items():
                if len(prepared := self._prepared(file, rows)):
                    yield split, prepared

    def _transformed(self, rows: pa.Table) -> Any:
        return self.transform(columns.to_batch(rows, self.recipe.preparation.batch_format)) if self.transform else rows

    def _prepared(self, file: SourceFile, rows: pa.Table) -> pa.Table:
        with typed(" while loading the transform"):
            _ = self.transform
        try:
            with typed(f" in the transform of {file.name}"):
                result = self._transformed(rows)
                prepared = columns.from_batch(result)
                if self.recipe.carried and len(prepared):
                    return carry(self.recipe.carried, rows, result, prepared, self._transformed)
                return prepared
        except DataError as error:
            raise DataError(f"{file.name}: {error.message}") from None

    def _copied(self, origin: Part, file: PartFile) -> Iterator[tuple[str, pa.Table]]:
        before = origin.files[: origin.files.index(file)]
        for split, count in file.rows.items():
            start = sum(other.rows.get(split, 0) for other in before)
            for shard in origin.shards[split]:
                if count > 0 and start < shard.rows:
                    if self._loaded.get(split, ("",))[0] != shard.uri:
                        self._loaded[split] = shard.uri, read_shard(self.store.storage, shard)
                    piece = self._loaded[split][1].slice(start, count)
                    count -= len(piece)
                    # Back in its own types, or a neighbour that is gone would leave its wider ones behind.
                    yield split, columns.conform(piece, columns.decode_schema(origin.schemas[file.schemas[split]]))
                start = max(0, start - shard.rows)
