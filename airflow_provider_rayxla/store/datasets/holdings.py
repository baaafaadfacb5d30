"""Which parts the cache has for a request's files, and which of them can be reused."""

from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import READER_VERSION, Packages, Request
from airflow_provider_rayxla.store.datasets.parts import Build, Part, plan, upgrades
from airflow_provider_rayxla.store.datasets.raw_columns import look_alike, mixed_in

Planned = dict[str, list[Part | Build]]


class Holdings:
    """The cached parts of a request's recipe. `own` has, by file id, the raw columns that they record for each file.

    Parts that another `READER_VERSION` made are ignored, since they may hold rows that were misread.
    """

    def __init__(self, request: Request, parts: list[Part], damaged: list[Part]) -> None:
        self.request, self._ids = request, {file.id for file in request.files}
        self.parts = [part for part in parts if part.reader == READER_VERSION]
        self.damaged = [part for part in damaged if part.reader == READER_VERSION]
        every = (*self.parts, *self.damaged)
        self.own = {file.id: part.columns[file.own] for part in every for file in part.files if file.own is not None}

    @property
    def package_names(self) -> list[str]:
        return sorted({name for part in self.parts for name in part.packages})

    def _is_reusable(self, part: Part, raw: list[RawColumn], installed: Packages) -> bool:
        if upgrades(part.packages, installed):
            return False
        # A contract fixes the raw columns and is part of the recipe's key, so all parts of this recipe have the same
        # ones.
        if self.request.recipe.contract:
            return True
        splitting = self.request.recipe.splitting
        if mixed_in(part.seen, splitting) != mixed_in(raw, splitting):
            return False
        return all(
            file.own is not None and look_alike(part.columns[file.own], part.seen, raw, self.request.recipe.preparation)
            for file in part.files
            if file.id in self._ids
        )

    def plan(self, raw: list[RawColumn], installed: Packages, contexts: dict[str, str] | None = None) -> Planned:
        """Plan a dataset with the raw columns `raw`, on a cluster that has the packages `installed`."""
        fit = [self._is_reusable(part, raw, installed) for part in self.parts]
        usable = [part for part, fits in zip(self.parts, fit, strict=True) if fits]
        others = [*self.damaged, *(part for part, fits in zip(self.parts, fit, strict=True) if not fits)]
        return {group: plan(files, usable, others, contexts) for group, files in self.request.sources.items()}


def parts_of(planned: Planned) -> list[Part]:
    return [item for items in planned.values() for item in items if isinstance(item, Part)]
