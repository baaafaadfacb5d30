"""Telling a table's folder from one of plain files. Read as plain files, a table would give its deleted rows too."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, product

from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreAccessError
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel, is_remote

_ICEBERG_FILE = r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?"
# By format: the folder of its log, and what lies in that.
_LOGS = {
    "delta": ("_delta_log", r"\d{20}\..+"),
    "iceberg": ("metadata", _ICEBERG_FILE),
    "Hudi": (".hoodie", ".+"),
    "Paimon": ("snapshot", r"snapshot-\d+"),
}
_PATTERNS = {format: re.compile(rf"(.*?)/{re.escape(log)}/{files}") for format, (log, files) in _LOGS.items()}
_READ = ("delta", "iceberg")
_GLANCE = 1000


def among(entries: Iterable[Entry]) -> dict[str, str]:
    """By folder, the format of each table whose log is among the entries."""
    uris = [entry.uri for entry in entries]
    # Delta comes last and so wins, since it can keep the other formats' logs beside its own.
    return {
        found[1]: format
        for format, pattern in reversed(_PATTERNS.items())
        for uri in uris
        if _LOGS[format][0] in uri and (found := pattern.fullmatch(uri))
    }


def format_at(source: str, tables: dict[str, str]) -> str | None:
    """If the source names a whole table that can be read."""
    format = "iceberg" if re.fullmatch(f".*/{_ICEBERG_FILE}", source) else tables.get(source.rstrip("/"))
    return format if format in _READ else None


def _folders_above(uri: str) -> list[str]:
    parts = uri.split("/")
    return ["/".join(parts[:count]) for count in range(3 if is_remote(uri) else 2, len(parts))]


def refuse_loose_files(storage: Storage, matched: dict[str, list[Entry]], tables: dict[str, str]) -> None:
    """`matched` has each source's files. `tables` has those below the sources; those above are looked for here."""

    def look(folder: str, log: str) -> dict[str, str]:
        with suppress(StoreAccessError):
            return among(islice(storage.list(f"{folder}/{log}/"), _GLANCE))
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
                if format in _READ
                else "Only Delta and Iceberg tables can be read: export this one as one of those, or as plain files."
            )
            raise ConfigurationError(
                f"The source {source} has files of the {format.capitalize()} table {folder}. On their own, they "
                f"would give rows that were deleted or replaced. {way_out}"
            )
