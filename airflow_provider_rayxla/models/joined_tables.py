"""A service's joined tables: read when the model is loaded, and again on request."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from airflow_provider_rayxla.data.prepare.joins import Joins, count_matches
from airflow_provider_rayxla.data.sources.joined_tables import JoinedTable, read_table, text_columns
from airflow_provider_rayxla.data.sources.listing import Lister
from airflow_provider_rayxla.protocol.contract import Contract
from airflow_provider_rayxla.protocol.dataset import Listing
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError, SourceError, StoreError
from airflow_provider_rayxla.protocol.joins import Join, check_size, one_for_each
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

Sources = Sequence[str | Sequence[str] | None]


class JoinedTables:
    """Joins a request's rows. Without a table, it serves only requests that bring that table's columns."""

    def __init__(self, storage: Storage, joins: list[Join], contract: Contract, sources: Sources | None) -> None:
        self._storage, self._contract = storage, contract
        self._joins = [
            replace(join, source=[str(source)] if isinstance(source, str | Path) else list(source)) if source else join
            for join, source in zip(joins, one_for_each(joins, sources), strict=True)
        ]
        self._tables: list[JoinedTable | None] = [None] * len(joins)
        self._problems: dict[int, RayXLAError] = {}
        for position, join in enumerate(self._joins):
            try:
                self._tables[position] = self._read(position)
            except (SourceError, StoreError, ConfigurationError) as error:
                self._problems[position] = error
                warnings.warn(
                    f"The joined table {join} cannot be read, so each request must bring its columns. {error.message}",
                    stacklevel=4,
                )
        self._joined = self._indexed(self._tables)

    def _indexed(self, tables: Sequence[JoinedTable | None]) -> Joins:
        return Joins(self._joins, [table and table.rows for table in tables], self._contract.raw)

    def _read(self, position: int) -> JoinedTable:
        join = self._joins[position]
        # Local files and the lists of a table's deleted rows are read from a store, as in a job.
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
            lister = Lister(Store(self._storage, folder), Path.cwd(), join.format, join.read_options)
            files = lister.files(join.source)
            check_size(join, sum(file.size for file in files))
            for uri, content in lister.uploads.items():
                lister.store.put(uri, content, marked=True)
            text = text_columns(join, position, self._contract.raw)
            return read_table(self._storage, join, Listing(lister.reading, files), text, self._tables[position])

    def refresh(self) -> None:
        """Requests are served meanwhile. If a table cannot be read, all stay as they were."""
        tables: list[JoinedTable | None] = [self._read(position) for position in range(len(self._joins))]
        self._tables, self._joined = tables, self._indexed(tables)

    def join(self, rows: pa.Table, *, checks_matches: bool) -> pa.Table:
        joined = self._joined
        for position, lookup in enumerate(joined.lookups):
            if lookup is None and not joined.given_in(rows, position):
                raise SourceError(
                    f"The rows lack the columns of the joined table {self._joins[position]}, which could not be read. "
                    f"Give them in the request, call refresh(), or pass join_sources. "
                    f"{self._problems[position].message}"
                )
        rows, found = joined(rows, as_given=True)
        for join, trained, ages in zip(self._joins, self._contract.joins, found, strict=True):
            if checks_matches and ages is not None:
                trained.check(join, count_matches(ages, join))
        return rows
