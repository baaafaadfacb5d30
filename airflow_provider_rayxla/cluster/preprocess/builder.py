"""Building one part of the cache, in a Ray task."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice

import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess.recipe_code import RecipeCode
from airflow_provider_rayxla.cluster.preprocess.setup import Setup
from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.cluster.preprocess.shard_writer import ShardWriter
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.prepare import transform_proof
from airflow_provider_rayxla.data.prepare.grouped import GroupPreparer
from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.data.prepare.row_schema import RowSchema
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.sources.raw import ROW_NUMBER, Pieces, format_in
from airflow_provider_rayxla.data.sources.stretches import Stretch
from airflow_provider_rayxla.data.sources.training_rows import training_rows
from airflow_provider_rayxla.data.statistics.profiling import profile_of
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import READER_VERSION, WHOLE, Packages, Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, RayXLAError, name_some
from airflow_provider_rayxla.protocol.profiles import merge
from airflow_provider_rayxla.protocol.secrets import without_untrained_variables
from airflow_provider_rayxla.store.datasets import profiles
from airflow_provider_rayxla.store.datasets.cache import RecipeCache, proof_in
from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartFile, Tally, upgrades, with_columns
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


def _with_origins(part: Part, origins: Sequence[Part]) -> Part:
    """The part with a record of what made its rows, merged from the parts that they came from."""
    return replace(
        part,
        reader=READER_VERSION,
        packages=common_packages(origin.packages for origin in origins),
        withheld=sorted({name for origin in origins for name in origin.withheld}),
        lagged=sorted({name for origin in origins for name in origin.lagged}),
        proof_uri=proof_in(origins),
    )


def with_profiles(cache: RecipeCache, part: Part, tallies: Sequence[Tally]) -> Part:
    """Store the profiles of the part's files, which have one tally each."""
    by_file = {
        file.id: {split: merge(batches) for split, batches in tally.profiles.items()}
        for file, tally in zip(part.files, tallies, strict=True)
    }
    summary, ids = profiles.summarize(by_file)
    return replace(part, profiles_uri=profiles.put(cache.store, cache.folder, by_file), raw_statistics=summary, ids=ids)


def _tally_of(reader: profiles.Reader, part: Part, file: PartFile) -> Tally:
    stored = reader.by_split(part.profiles_uri, file.id) if part.profiles_uri else {}
    return Tally(file.rows_read, file.matches, {split: [profile] for split, profile in stored.items()})


def _files_by_id(part: Part) -> dict[str, tuple[PartFile, Counter[str]]]:
    """Each of the part's files, with the number of rows that come before its own in each split."""
    found, starts = {}, Counter[str]()
    for file in part.files:
        found[file.id], starts = (file, starts), starts + Counter(file.rows)
    return found


def joined(cache: RecipeCache, parts: Sequence[Part]) -> Part:
    """The part of one large file, joined from the parts that several tasks made of its stretches, in their order."""
    (file,), splits = parts[0].files, dict.fromkeys(split for part in parts for split in part.shards)
    shards = {split: [shard for part in parts for shard in part.shards.get(split, [])] for split in splits}
    schemas = [
        columns.common_schema(((file.name, columns.decode_schema(s.schema)) for s in own), optional_columns=False)
        for own in shards.values()
    ]
    tally, reader = Tally(), profiles.Reader(cache.store.storage)
    for part in parts:
        tally.add(_tally_of(reader, part, part.files[0]))
    file = replace(
        file,
        rows={split: sum(shard.rows for shard in own) for split, own in shards.items()},
        rows_read=tally.rows,
        matches=tally.matches,
        schemas={split: place for place, split in enumerate(shards)},
    )
    part = replace(parts[0], files=[file], shards=shards, schemas=list(map(columns.encode_schema, schemas)))
    return with_profiles(cache, _with_origins(part, parts), [tally])


class Builder:
    """There is one per worker process, so that a transform class is built once and called for many parts."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.store, self.recipe, self.raw = setup, setup.store, setup.recipe, setup.raw
        self.code = RecipeCode(self.store.storage, self.recipe, archived=setup.archived)
        self.cache = RecipeCache(self.store, self.recipe)
        self._loaded: dict[str, tuple[str, pa.Table]] = {}

    @cached_property
    def preparer(self) -> Preparer:
        storage, preparation = self.store.storage, self.recipe.preparation

        def real_rows() -> Iterator[pa.Table]:
            return (self.setup.joins(rows)[0] for rows in training_rows(storage, self.setup.trained_on, self.raw))

        with typed(" while loading the transform"), running_user_code():
            transform = load_transform(storage, preparation, self.code.archive, lenient=self.recipe.lenient_arguments)
            preparer = (GroupPreparer if preparation.grouping else Preparer)(
                self.recipe, self.raw, transform, real_rows
            )
            transform_proof.verify(storage, preparer)
            return preparer

    @cached_property
    def _package_use(self) -> PackageUse:
        preparation = self.recipe.preparation
        return PackageUse(preparation.transform, preparation.imports, preparation.batch_format)

    def origin(self, sample: pa.Table | None) -> Part:
        """An empty part that records what this worker's transform has used. With a `sample`, it has its proof too."""
        withheld, lagged = sorted(self.preparer.withheld), sorted(self.preparer.lagged)
        packages = self._package_use.so_far()
        proof_uri = None if sample is None else transform_proof.record(self.store, self.preparer, sample, packages)
        return Part([], {}, packages=packages, proof_uri=proof_uri, withheld=withheld, lagged=lagged)

    @cached_property
    def _row_schema(self) -> RowSchema | None:
        if self.recipe.preparation.row_schema is None:
            return None
        with typed(" while loading the row_schema"), running_user_code():
            return RowSchema(self.recipe, self.raw, self.code.archive)

    def read(
        self,
        files: Sequence[SourceFile],
        own: Mapping[str, list[RawColumn]],
        *,
        numbered: bool = False,
        history: Collection[str] = (),
    ) -> Iterator[tuple[SourceFile, Pieces, Tally]]:
        """As `Setup.read`, with each file's rows validated and profiled, unless its id is in `history`.

        `own` has the columns that each file has on its own.
        """
        schema, added = self._row_schema, {ROW_NUMBER, *(c.name for c in self.raw if c.join is not None)}

        def inspected(file: SourceFile, pieces: Pieces, tally: Tally) -> Pieces:
            types = {column.name: column for column in own.get(file.id, [])}
            for split, rows in schema.checked(pieces, file.name) if schema else pieces:
                of_file = rows.select([name for name in rows.column_names if name not in added])
                tally.profiles.setdefault(split, []).append(profile_of(of_file, types))
                yield split, rows.drop_columns(ROW_NUMBER) if schema and not numbered else rows

        for file, pieces, tally in self.setup.read(files, numbered=numbered or bool(schema)):
            yield file, pieces if file.id in history else inspected(file, pieces, tally), tally

    def add_profiles(self, part: Part, files: list[SourceFile]) -> Part:
        """For a part from before there were profiles. Its files are read again, and its shards stay."""
        own = {file.id: part.columns[file.own] for file in part.files if file.own is not None}
        tallies = []
        for _, pieces, tally in self.read(files, own):
            deque(pieces, maxlen=0)
            tallies.append(tally)
        self.cache.add_part(part := with_profiles(self.cache, part, tallies))
        return part

    def build(self, build: Build, refreshed_at: float) -> Part:
        """Read and transform the build's files, one file and one split at a time, and write its part."""
        samples: list[pa.Table] = []

        def transformed(file: SourceFile, pieces: Pieces) -> Pieces:
            for split, rows in pieces:
                try:
                    with typed(f" in the transform of {file.name}"), running_user_code():
                        prepared = self.preparer(rows, self.recipe.carried)
                except DataError as error:
                    raise DataError(f"{file.name}: {error.message}", traceback=error.traceback) from None
                if len(prepared):
                    if build.proves and not samples:
                        samples.append(transform_proof.sample_of(rows))
                    yield split, prepared

        def origins() -> list[Part]:
            return [self.origin(next(iter(samples), None))] if build.to_process else []

        if build.to_process and (check := self.preparer.batch_check) and build.neighbor:
            with suppress(RayXLAError):
                for _, pieces, _ in self.setup.read([build.neighbor]):
                    for _, rows in islice(pieces, len(self.recipe.splitting.splits or WHOLE)):
                        check.remember(rows)
        prepared = (
            (transformed(file, pieces), tally) for file, pieces, tally in self.read(build.to_process, build.own)
        )
        return self.write(build, refreshed_at, prepared, origins)

    def write(
        self,
        build: Build,
        refreshed_at: float,
        prepared: Iterator[tuple[Pieces, Tally]],
        origins: Callable[[], list[Part]],
    ) -> Part:
        """`prepared` has the rows of each file that is not copied. `origins` says afterwards what made them."""
        optional = has_optional_columns(self.recipe, build.files)
        writers: dict[str, ShardWriter] = {}
        files, tallies, reader = [], [], profiles.Reader(self.store.storage)
        schemas: dict[str, int] = {}
        in_origins = list(map(_files_by_id, build.origins))
        for file in build.files:
            counts: dict[str, int] = {}
            own: dict[str, pa.Schema] = {}
            if file.id in build.copies:
                origin = build.origins[build.copies[file.id]]
                earlier, starts = in_origins[build.copies[file.id]][file.id]
                pieces, tally = self._copied(origin, earlier, starts), _tally_of(reader, origin, earlier)
            else:
                pieces, tally = next(prepared)
            for split, table in pieces:
                counts[split] = counts.get(split, 0) + len(table)
                seen = (own.get(split, table.schema), table.schema)
                own[split] = columns.common_schema(((file.name, one) for one in seen), optional_columns=optional)
                writers.setdefault(split, ShardWriter(self.cache, optional_columns=optional)).add(file.name, table)
            places = {split: schemas.setdefault(columns.encode_schema(one), len(schemas)) for split, one in own.items()}
            made = PartFile(file.id, file.name, counts, tally.rows, build.stamps.get(file.id, refreshed_at), places)
            files.append(replace(made, context=build.contexts.get(file.id), matches=tally.matches))
            tallies.append(tally)
        for writer in writers.values():
            writer.flush()
        part = Part(files, {split: writer.shards for split, writer in writers.items()}, list(schemas))
        part = _with_origins(part, [*origins(), *build.origins])
        if all(origin.profiles_uri for origin in build.origins):
            part = with_profiles(self.cache, part, tallies)
        part = part if self.recipe.contract else with_columns(part, self.raw, build.own)
        if not isinstance(build.files[0], Stretch):
            self.cache.add_part(part)
        self._loaded.clear()
        return part

    def _copied(self, origin: Part, file: PartFile, starts: Counter[str]) -> Iterator[tuple[str, pa.Table]]:
        """A file's rows by split, taken from an earlier part so that they need not be transformed again."""
        for split, count in file.rows.items():
            start = starts[split]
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


_builder = lru_cache(maxsize=1)(Builder)


@contextmanager
def builder_of(setup: Setup) -> Iterator[Builder]:
    """This process's Builder. Within the block, the transform finds its own files and variables."""
    builder = _builder(setup)
    with without_untrained_variables(setup.recipe.preparation.variables), builder.code.entered():
        yield builder
