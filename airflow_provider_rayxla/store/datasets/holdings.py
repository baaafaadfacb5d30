"""What the cache holds of a request's files, and which of it will do."""

from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Request
from airflow_provider_rayxla.store.datasets.parts import Build, Part, plan, with_columns
from airflow_provider_rayxla.store.datasets.raw_columns import look_alike

Planned = dict[str, list[Part | Build]]


class Holdings:
    """`own` has, by id, the raw columns of each file that a part has a record of."""

    def __init__(self, request: Request, parts: list[Part], damaged: list[Part]) -> None:
        self.request, self._ids = request, {file.id for file in request.files}
        # Format 1 knew a file on the Airflow worker by its absolute path.
        ids = {file.id_by_name: file.id for file in request.files if file.place and not (file.table or file.period)}
        self.parts, self.damaged = (
            [replace(part, files=[replace(f, id=ids.get(f.id, f.id)) for f in part.files]) for part in some]
            if ids
            else some
            for some in (parts, damaged)
        )
        every = (*self.parts, *self.damaged)
        self.own = {file.id: part.columns[file.own] for part in every for file in part.files if file.own is not None}

    def _will_do(self, part: Part, raw: list[RawColumn], surveyed: Mapping[str, list[RawColumn]]) -> bool:
        for file in (file for file in part.files if file.id in self._ids):
            if file.own is not None:
                own, seen = part.columns[file.own], part.seen
            elif file.id in surveyed:
                # Format 1 read each file on its own, and gave floats for any whole numbers with a null among them.
                own = seen = [replace(column, exact=False) for column in surveyed[file.id]]
            else:
                return False
            if not look_alike(own, seen, raw, self.request.recipe.preparation):
                return False
        return True

    def adopt(self, raw: list[RawColumn], own: Mapping[str, list[RawColumn]]) -> list[Part]:
        """Parts of format 1 whose rows are right as they are, now with a record of their columns."""
        old = (part for part in self.parts if any(f.id in self._ids and f.id not in self.own for f in part.files))
        adopted = [with_columns(part, raw, own) for part in old if self._will_do(part, raw, own)]
        self.parts += adopted
        return adopted

    def plan(self, raw: list[RawColumn]) -> Planned:
        # A contract is part of its recipe's key, so all its parts were read alike.
        fit = [bool(self.request.recipe.contract) or self._will_do(part, raw, {}) for part in self.parts]
        usable = [part for part, fits in zip(self.parts, fit, strict=True) if fits]
        others = [*self.damaged, *(part for part, fits in zip(self.parts, fit, strict=True) if not fits)]
        return {group: plan(files, usable, others) for group, files in self.request.sources.items()}
