"""Recognizing the folder of a Delta, Iceberg or similar table.

Reading its Parquet files as plain files would also give the rows that were deleted or replaced.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, product

from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreAccessError
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel, is_remote

_ICEBERG_FILE = r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?"
# For each format, the folder of its log and the pattern of the file names in it.
_LOGS = {
    "delta": ("_delta_log", r"\d{20}\..+"),
    "iceberg": ("metadata", _ICEBERG_FILE),
    "Hudi": (".hoodie", ".+"),
    "Paimon": ("snapshot", r"snapshot-\d+"),
}
_PATTERNS = {format: re.compile(rf"(.*?)/{re.escape(log)}/{files}") for format, (log, files) in _LOGS.items()}
_SUPPORTED = ("delta", "iceberg")
_MOST_LOG_ENTRIES = 1000


def among(entries: Iterable[Entry]) -> dict[str, str]:
    """Find the tables whose log is among the entries, and return their formats by folder."""
    uris = [entry.uri for entry in entries]
    # A Delta table can keep other formats' logs beside its own. It is matched last, so that it overrides them.
    return {
        found[1]: format
        for format, pattern in reversed(_PATTERNS.items())
        for uri in uris
        if _LOGS[format][0] in uri and (found := pattern.fullmatch(uri))
    }


def format_at(source: str, tables: dict[str, str]) -> str | None:
    """Return the table's format if the source names a whole table of a supported format."""
    format = "iceberg" if re.fullmatch(f".*/{_ICEBERG_FILE}", source) else tables.get(source.rstrip("/"))
    return format if format in _SUPPORTED else None


def _folders_above(uri: str) -> list[str]:
    parts = uri.split("/")
    return ["/".join(parts[:count]) for count in range(3 if is_remote(uri) else 2, len(parts))]


def refuse_loose_files(storage: Storage, matched: dict[str, list[Entry]], tables: dict[str, str]) -> None:
    """Refuse a source that matches data files of a table without naming the table itself.

    `matched` has each source's files. `tables` has the tables found below the sources. Those in the folders above the
    sources are searched for here.
    """

    def look(folder: str, log: str) -> dict[str, str]:
        with suppress(StoreAccessError):
            return among(islice(storage.list(f"{folder}/{log}/"), _MOST_LOG_ENTRIES))
        return {}

    above = {
        folder
        for source, entries in matched.items()
        if any(entry.uri.endswith(".parquet") for entry in entries)
        for folder in _folders_above(re.split(r"[*?\[]", source.rstrip("/"))[0])
    }
    for found in in_parallel(lambda pair: look(*pair), product(sorted(above), (log for log, _ in _LOGS.values()))):
        tables = {**found, **tables}
    for (folder, format), (source, entries) in product(tables.items(), matched.items()):
        if any(entry.uri.startswith(f"{folder}/") for entry in entries):
            way_out = (
                f"Pass source={folder!r}, and choose rows with read_options['filter']."
                if format in _SUPPORTED
                else "Only Delta and Iceberg tables can be read: export this one as one of those, or as plain files."
            )
            raise ConfigurationError(
                f"The source {source} has files of the {format.capitalize()} table {folder}. On their own, they "
                f"would give rows that were deleted or replaced. {way_out}"
            )
