"""Spreading a preprocessing job's source files over Ray tasks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.data.sources import stretches
from airflow_provider_rayxla.data.sources.raw import format_in
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Recipe, SourceFile
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.parts import Build, plan

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """With `archived`, the tasks take the transform from its archive in the store, and not from `working_dir`."""

    def __init__(self, driver: Driver, *, archived: bool) -> None:
        self.driver, self.store, self.archived = driver, driver.store, archived
        # Ray reuses a process only for work with the same environment, and nothing reads this variable. It keeps the
        # model's workers from starting in a process where the transform has imported libraries or registered types.
        self._options: Json = {"runtime_env": {"env_vars": {"RAYXLA_ARCHIVED": "1"}}} if archived else {}

    def await_cpu(self) -> None:
        tasks.await_cpu(self.driver, **self._options)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Each item's index and the result of `function` for it, in the order in which the tasks finish."""
        return tasks.each(function, items, **self._options)

    def shuffled(self, items: Sequence[T], first: Any, *later: Any) -> Iterator[tasks.Message]:
        return tasks.shuffled(items, first, *later, **self._options)

    def spread(self, recipe: Recipe, groups: list[list[SourceFile]]) -> list[list[list[SourceFile]]]:
        """For each group of files, the files of each of its tasks. Only a large Parquet file gets several tasks."""

        def spread_one(files: list[SourceFile]) -> list[list[SourceFile]]:
            if len(files) == 1 and format_in(recipe, files[0]) == "parquet":
                return [[stretch] for stretch in stretches.of(self.store.storage, files[0])]
            return [files]

        return in_parallel(spread_one, groups)

    def groups(self, recipe: Recipe, files: list[SourceFile]) -> list[list[SourceFile]]:
        """The files in their order, grouped into the work of one task each."""
        groups = [item.files for item in plan(files, []) if isinstance(item, Build)]
        return [group for of_tasks in self.spread(recipe, groups) for group in of_tasks]
