"""What all Ray tasks of one preprocessing share, and the objects that each worker process builds from it once."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow as pa

from airflow_provider_rayxla.cluster.preprocess.recipe_code import RecipeCode
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.data.prepare.joins import Joins, count_matches
from airflow_provider_rayxla.data.sources.raw import Pieces, RawReader
from airflow_provider_rayxla.protocol.contract import RawColumn, of_source
from airflow_provider_rayxla.protocol.dataset import Recipe, SourceFile
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.store.datasets.parts import Tally
from airflow_provider_rayxla.store.root import Store


def task_reader(root: str, recipe: Recipe, *, archived: bool) -> RawReader:
    """A reader of the sources for a Ray task, once the task's `imports` have run."""
    storage = tasks.worker_store(root).storage
    RecipeCode(storage, recipe, archived=archived).run_imports()
    return RawReader(storage, recipe)


@dataclass(frozen=True)
class Setup:
    """Its copies are equal by `id`, so that it can be the key of a worker's cache."""

    root: str = field(compare=False)
    recipe: Recipe = field(compare=False)
    raw: list[RawColumn] = field(compare=False)
    trained_on: str | None = field(compare=False)
    archived: bool = field(compare=False)
    # Fetches the joined tables from Ray's object store.
    tables: Callable[[], list[pa.Table]] = field(compare=False)
    id: str = field(default_factory=secrets.token_hex)

    @property
    def store(self) -> Store:
        return tasks.worker_store(self.root)

    @property
    def joins(self) -> Joins:
        return _joins(self)

    def read(
        self, files: Sequence[SourceFile], *, numbered: bool = False
    ) -> Iterator[tuple[SourceFile, Pieces, Tally]]:
        """Each file with its joined rows by split. Its tally is complete once those have been consumed."""
        reader = task_reader(self.root, self.recipe, archived=self.archived)
        for file, pieces in reader.files(files, of_source(self.raw), numbered=numbered):
            tally = Tally()
            yield file, self._joined(file, pieces, reader, tally), tally

    def _joined(self, file: SourceFile, pieces: Pieces, reader: RawReader, tally: Tally) -> Pieces:
        joins = self.recipe.preparation.joins
        for split, rows in pieces:
            if joins and reader.format(file) == "jsonl":
                rows = self.with_keys(rows)
            try:
                rows, ages = self.joins(rows)
            except DataError as error:
                raise DataError(f"{file.name}: {error.message}") from None
            tally.add(
                Tally(
                    len(rows),
                    [count_matches(own, join) for own, join in zip(ages, joins, strict=True) if own is not None],
                )
            )
            yield split, rows

    def with_keys(self, rows: pa.Table) -> pa.Table:
        """Add the source's key columns that the rows lack, as nulls. In JSON, a key may be absent from a whole file."""
        keys = self.recipe.preparation.key_columns
        for column in of_source(self.raw):
            if column.name in keys and column.name not in rows.column_names:
                rows = rows.append_column(column.name, pa.nulls(len(rows)))
        return rows


@lru_cache(maxsize=1)
def _joins(setup: Setup) -> Joins:
    return Joins(setup.recipe.preparation.joins, setup.tables(), setup.raw)
