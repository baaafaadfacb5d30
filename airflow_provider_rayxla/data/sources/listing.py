"""Listing what a source names: files, or the data files of a table. Airflow does this, and so does a service."""

from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_rayxla.data.read_options import TABLE_FORMATS, TABLE_OPTIONS
from airflow_provider_rayxla.data.sources import tables
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Reading, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.tables import Table
from airflow_provider_rayxla.store.datasets.sources import list_sources, located, with_places
from airflow_provider_rayxla.store.root import Store


@dataclass
class Lister:
    """Lists sources of one `format` and `options`, which are checked `read_options`. Relative paths start at `base`.

    It collects three things along the way. `uploads` has the data that only this machine can read, by the URI from
    which it will be read. `tables` has the Delta and Iceberg tables that were listed, and `pins` their versions. A
    table that `pins` already has is read at that version.
    """

    store: Store
    base: Path
    format: str | None
    options: Json = field(default_factory=dict)
    missing_ok: bool = False
    pins: dict[str, str | None] = field(default_factory=dict)
    uploads: dict[str, bytes | Path] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)

    @property
    def reading(self) -> Reading:
        """How to read the files that were listed."""
        if (of_tables := self.options.keys() & set(TABLE_OPTIONS)) and not self.tables:
            raise ConfigurationError(
                f"read_options[{min(of_tables)!r}] is for Delta and Iceberg, but source is no table."
            )
        of_files = {name: value for name, value in self.options.items() if name not in TABLE_OPTIONS}
        return Reading(None if self.format in TABLE_FORMATS else self.format, of_files, self.tables)

    def files(self, patterns: list[str]) -> list[SourceFile]:
        format = "iceberg" if "catalog" in self.options else self.format
        if format is not None and format in TABLE_FORMATS:
            places = patterns if "catalog" in self.options else [located(one, self.base) for one in patterns]
            files = [file for place in dict.fromkeys(places) for file in self._table(place, format)]
        else:
            read_table = self._table if self.format in (None, "parquet") else None
            files = list_sources(self.store, patterns, self.base, missing_ok=self.missing_ok, read_table=read_table)
        self.uploads.update({file.uri: Path(file.name) for file in files if file.uploaded})
        return with_places(files, patterns, self.base, by_path=self.format == "bytes")

    def _table(self, place: str, format: str) -> list[SourceFile]:
        table, files = tables.read(self.store, place.rstrip("/"), format, self.options, self.pins, self.uploads)
        self.tables.append(table)
        return files
