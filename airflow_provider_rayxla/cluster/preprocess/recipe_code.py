"""Where a preprocessing task finds the user's code: in the job's `working_dir`, or in the transform's archive."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode, archived_code
from airflow_provider_rayxla.usercode.packages import running_user_code


class RecipeCode:
    """`archived` is for a job whose `working_dir` is a model's, and may have another version of the transform."""

    def __init__(self, storage: Storage, recipe: Recipe, *, archived: bool) -> None:
        self._imports, code_uri = recipe.preparation.imports, recipe.preparation.code_uri
        self.archive: ArchivedCode | None = None
        if archived and code_uri:
            self.archive = archived_code(storage, code_uri)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Within the block, relative paths and imports by name find the transform's own files."""
        if self.archive is None:
            yield
            return
        with self.archive.entered(), self.archive.shadowing_host():
            yield

    def run_imports(self) -> None:
        """Import the task's `imports`, which may register something that reading the sources needs."""
        if self._imports:
            with self.entered(), running_user_code():
                building.import_all(self._imports, self.archive)
