"""Building one part of the cache, in a Ray Data task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess.recipe_code import RecipeCode
from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.cluster.preprocess.shard_writer import ShardWriter
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.prepare import transform_proof
from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.sources.raw import Pieces, RawReader, format_in
from airflow_provider_rayxla.data.sources.stretches import Stretch
from airflow_provider_rayxla.data.sources.training_rows import training_rows
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import READER_VERSION, Packages, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.store.datasets.cache import RecipeCache, proof_in
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartFile, upgrades, with_columns
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode.packages import PackageUse, running_user_code
from airflow_provider_rayxla.usercode.transform import load_transform


def has_optional_columns(recipe: Recipe, files: Sequence[SourceFile]) -> bool:
    """In JSON a key may be absent from a whole file. In other formats a missing column is a mistake."""
    return any(format_in(recipe, file) == "jsonl" for file in files)


def common_packages(every: Iterable[Packages]) -> Packages:
    """Merge the packages that made the parts of one dataset. Two versions of one package are refused."""
    merged: Packages = {}
    for packages in every:
        if differing := upgrades(merged, packages):
            raise ConfigurationError(
                f"The transform ran with different versions of {name_some(differing)}, so its rows would not be alike. "
                "Give all nodes the same packages, and run the task again."
            )
        merged |= packages
    return dict(sorted(merged.items()))


def joined(parts: Sequence[Part]) -> Part:
    """The part of one large file, joined from the parts that several tasks made of its stretches, in their order."""
    (file,), splits = parts[0].files, dict.fromkeys(split for part in parts for split in part.shards)
    shards = {split: [shard for part in parts for shard in part.shards.get(split, [])] for split in splits}
    schemas = [
        columns.common_schema(((file.name, columns.decode_schema(s.schema)) for s in own), optional_columns=False)
        for own in shards.values()
    ]
    file = replace(
        file,
        rows={split: sum(shard.rows for shard in own) for split, own in shards.items()},
        rows_read=sum(part.files[0].rows_read for part in parts),
        schemas={split: place for place, split in enumerate(shards)},
    )
    return replace(
        parts[0],
        files=[file],
        shards=shards,
        schemas=list(map(columns.encode_schema, schemas)),
        packages=common_packages(part.packages for part in parts),
        withheld=sorted({name for part in parts for name in part.withheld}),
    )


class Builder:
    """There is one per worker process, so that a transform class is built once and called for many parts.

    Call `build` within `code.entered()`.
    """

    def __init__(
        self, store: Store, recipe: Recipe, raw: list[RawColumn], trained_on: str | None, *, archived: bool
    ) -> None:
        self.store, self.recipe, self.raw = store, recipe, raw
        self.trained_on = trained_on
        self.code = RecipeCode(store.storage, recipe, archived=archived)
        self.cache = RecipeCache(store, recipe)
        self.reader = RawReader(store.storage, recipe)
        self._loaded: dict[str, tuple[str, pa.Table]] = {}
        # A few raw rows of the current build, if it records the transform's proof.
        self._sample: pa.Table | None = None

    @cached_property
    def preparer(self) -> Preparer:
        with typed(" while loading the transform"), running_user_code():
            transform = load_transform(
                self.store.storage, self.recipe.preparation, self.code.archive, lenient=self.recipe.lenient_arguments
            )
            real_rows = partial(training_rows, self.store.storage, self.trained_on, self.raw)
            preparer = Preparer(self.recipe, self.raw, transform, real_rows)
            transform_proof.verify(self.store.storage, preparer)
            return preparer

    @cached_property
    def _package_use(self) -> PackageUse:
        preparation = self.recipe.preparation
        return PackageUse(preparation.transform, preparation.imports, preparation.batch_format)

    def _with_origin(self, part: Part, build: Build) -> Part:
        """The part with a record of what made its rows: this worker's transform, and those of any copied rows."""
        packages = [origin.packages for origin in build.origins]
        withheld = {name for origin in build.origins for name in origin.withheld}
        if build.to_process:
            withheld |= self.preparer.withheld
            packages.append(self._package_use.so_far())
        part = replace(part, reader=READER_VERSION, packages=common_packages(packages), withheld=sorted(withheld))
        if self._sample is None:
            return replace(part, proof_uri=proof_in(build.origins))
        return replace(part, proof_uri=transform_proof.record(self.store, self.preparer, self._sample, part.packages))

    def build(self, build: Build, refreshed_at: float) -> Part:
        optional = has_optional_columns(self.recipe, build.files)
        writers: dict[str, ShardWriter] = {}
        files = []
        schemas: dict[str, int] = {}
        raw, self._sample = self.reader.files(build.to_process, self.raw), None
        for file in build.files:
            counts: dict[str, int] = {}
            own: dict[str, pa.Schema] = {}
            read = [0]
            if file.id in build.copies:
                origin = build.origins[build.copies[file.id]]
                earlier = next(held for held in origin.files if held.id == file.id)
                pieces, read = self._copied(origin, earlier), [earlier.rows_read]
            else:
                pieces = self._processed(*next(raw), read, proves=build.proves)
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
        part = self._with_origin(part, build)
        part = part if self.recipe.contract else with_columns(part, self.raw, build.own)
        if not isinstance(build.files[0], Stretch):
            self.cache.add_part(part)
        self._loaded.clear()
        return part

    def _processed(self, file: SourceFile, pieces: Pieces, read: list[int], *, proves: bool) -> Pieces:
        """The transform sees one file and one split at a time, so a row's result never depends on other files."""
        preparer = self.preparer
        for split, rows in pieces:
            read[0] += len(rows)
            try:
                with typed(f" in the transform of {file.name}"), running_user_code():
                    prepared = preparer(rows, self.recipe.carried)
            except DataError as error:
                raise DataError(f"{file.name}: {error.message}", traceback=error.traceback) from None
            if len(prepared):
                if proves and self._sample is None:
                    self._sample = transform_proof.sample_of(rows)
                yield split, prepared

    def _copied(self, origin: Part, file: PartFile) -> Iterator[tuple[str, pa.Table]]:
        """A file's rows by split, taken from an earlier part so that they need not be transformed again."""
        before = origin.files[: origin.files.index(file)]
        for split, count in file.rows.items():
            start = sum(other.rows.get(split, 0) for other in before)
            for shard in origin.shards[split]:
                if count > 0 and start < shard.rows:
                    if self._loaded.get(split, ("",))[0] != shard.uri:
                        self._loaded[split] = shard.uri, read_shard(self.store.storage, shard)
                    piece = self._loaded[split][1].slice(start, count)
                    count -= len(piece)
                    # The shard may have wider types for the sake of another file, which may have left the source.
                    # So the rows go back to their own file's types.
                    yield split, columns.conform(piece, columns.decode_schema(origin.schemas[file.schemas[split]]))
                start = max(0, start - shard.rows)
