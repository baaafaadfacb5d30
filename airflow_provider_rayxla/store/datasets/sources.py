"""Turning the `source` argument into a list of files, each with an identity that changes when its content does."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError
from airflow_provider_rayxla.store.backends.base import Entry, file_sha256
from airflow_provider_rayxla.store.backends.storage import Storage, check_uri, in_parallel, is_remote
from airflow_provider_rayxla.store.datasets import table_folders
from airflow_provider_rayxla.store.root import Store

# Lists the data files of a Delta or Iceberg table, given its location and its format.
ReadTable = Callable[[str, str], list[SourceFile]]

_WILDCARD = re.compile(r"\*\*/|\*\*|\*|\?|\[!?[^\]/]+\]")


def _regex(pattern: str) -> re.Pattern[str]:
    """Translate a glob. `*` and `?` stay within one folder, and `**` crosses folders. A folder matches all it holds."""
    parts, end = [], 0
    for match in _WILDCARD.finditer(pattern):
        token = match.group()
        known = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        chars = token.replace("\\", "\\\\").replace("[!", "[^/", 1)
        parts += [re.escape(pattern[end : match.start()]), known.get(token, chars)]
        end = match.end()
    return re.compile("".join(parts) + re.escape(pattern[end:].rstrip("/")) + "(?:/.*)?", re.DOTALL)


def _is_marker(relative: str) -> bool:
    """Hadoop's rule: names that start with `_` or `.` are not data, unless they are partition folders."""
    parts = relative.split("/")
    return relative.endswith("_$folder$") or any(
        p.startswith(".") or (p.startswith("_") and "=" not in p) for p in parts
    )


def _data_under(storage: Storage, prefix: str, tables: dict[str, str]) -> list[Entry]:
    start = prefix.rfind("/") + 1
    # A pattern that itself starts a name with `_` or `.` asks for such names.
    named = prefix[start:].startswith(("_", "."))
    entries = list(storage.list(prefix))
    tables.update(table_folders.among(entries))
    return [e for e in entries if not _is_marker(e.uri[start:].partition("/")[2] if named else e.uri[start:])]


def matching(storage: Storage, pattern: str, tables: dict[str, str]) -> list[Entry]:
    """List what a source names: the object with exactly this name, else the files in this folder, else a glob's
    matches.

    The folders of any Delta or Iceberg tables that the listing comes across are added to `tables`, with their formats.
    """
    wildcard = _WILDCARD.search(pattern)
    path = pattern.partition("://")[2] if is_remote(pattern) else pattern
    if is_remote(pattern) and _WILDCARD.search(path.partition("/")[0]):
        raise ConfigurationError(f"The source {pattern} has a wildcard in its bucket's name. Name each bucket.")
    has_key = "/" in path and not pattern.endswith("/")
    if has_key and (entry := storage.stat(pattern)):
        return [entry]
    entries = _data_under(storage, pattern.rstrip("/") + "/", tables)
    if not entries and wildcard:
        try:
            regex = _regex(pattern)
        except re.error as error:
            raise ConfigurationError(f"The source {pattern} is not a valid pattern: {error}.") from None
        entries = [e for e in _data_under(storage, pattern[: wildcard.start()], tables) if regex.fullmatch(e.uri)]
    return sorted(entries, key=lambda entry: entry.uri)


def describe(store: Store, entry: Entry) -> SourceFile:
    if is_remote(entry.uri):
        return SourceFile(entry.uri, entry.uri, entry.size, entry.etag)
    checksum = file_sha256(Path(entry.uri))
    uri = store.upload_uri(checksum, Path(entry.uri).name)
    # A joined DataFrame's copy in a store on disk is its own upload, and is read in place.
    return SourceFile(entry.uri, uri, entry.size, entry.etag if uri == entry.uri else checksum)


def located(pattern: str, base: Path) -> str:
    """Make a source absolute. A relative path starts at `base`."""
    return check_uri(pattern, "source") if "://" in pattern else str(base / pattern)


def fixed_part(pattern: str) -> str:
    """The file or folder that a pattern names, or the folder above its first wildcard."""
    wildcard = _WILDCARD.search(pattern)
    return pattern[: wildcard.start()].rpartition("/")[0] or "/" if wildcard else pattern


def list_sources(
    store: Store, patterns: Iterable[str], base: Path, *, missing_ok: bool, read_table: ReadTable | None = None
) -> list[SourceFile]:
    """List the files that the patterns name, in order and each once.

    With `read_table`, a pattern that names a table is read as one, and loose files of a table are refused.
    """
    patterns, storage = [located(pattern, base) for pattern in patterns], store.storage.sources
    tables: dict[str, str] = {}
    listed = dict(zip(patterns, in_parallel(partial(matching, storage, tables=tables), patterns), strict=True))
    whole = {p: format for p in patterns if read_table and (format := table_folders.format_at(p, tables))}
    if read_table:
        loose = {p: entries for p, entries in listed.items() if p not in whole and [p] != [e.uri for e in entries]}
        table_folders.refuse_loose_files(storage, loose, tables)
    found: dict[str, SourceFile] = {}
    for pattern, entries in listed.items():
        if read_table and pattern in whole:
            found |= {file.name: file for file in read_table(pattern, whole[pattern])}
            continue
        if not entries and not missing_ok:
            where = "" if is_remote(pattern) else " on the Airflow worker"
            raise SourceError(
                f"The source {pattern} matches no file{where}. If that is expected, pass missing_ok=True."
            )
        found |= {entry.uri: describe(store, entry) for entry in entries if entry.uri not in found}
    return list(found.values())


def with_places(files: list[SourceFile], patterns: list[str], base: Path, *, by_path: bool) -> list[SourceFile]:
    """Set each local file's `place`: the part of its path that its rows depend on.

    The cache identifies the file by that, so it still recognizes the file after its folder has moved. Normally the
    place is the file's name and its `key=value` folders. With `by_path`, the rows hold the path itself, so it is the
    path below `base`, or for a file outside `base` the path from the folder that all `patterns` share.
    """
    fixed = (
        base / _WILDCARD.split(pattern.removeprefix("file://"))[0] for pattern in patterns if not is_remote(pattern)
    )
    folders = [path if path.is_dir() else path.parent for path in fixed]
    above = Path(os.path.commonpath(folders or [Path("/")])).parent
    placed, met = [], Counter[tuple[str, str]]()
    for file in files:
        path = Path(file.name)
        if file.uploaded and by_path:
            file = replace(file, place=os.path.relpath(path, base if path.is_relative_to(base) else above))
        elif file.uploaded:
            place = "/".join([*(part for part in path.parent.parts if "=" in part), path.name])
            met[place, file.version] += 1
            file = replace(file, place=f"{place}#{met[place, file.version]}")
        placed.append(file)
    return placed


def storage_of(storage: Storage, file: SourceFile) -> Storage:
    """Return the storage to read a file with. An uploaded file is in the store, and not among the sources."""
    return storage if file.uploaded else storage.sources


def gone(file: SourceFile) -> SourceError:
    way_out = (
        "If a vacuum has removed it, clear the task, to read a later version" if file.table else "Run the task again"
    )
    return SourceError(f"{file.name} is gone since it was listed. {way_out}.")


def fetch(storage: Storage, file: SourceFile, path: Path) -> None:
    """Download exactly the version that was listed."""
    try:
        storage_of(storage, file).download(file.uri, path, file.etag)
    except FileNotFoundError:
        raise gone(file) from None
    if file.uploaded and file_sha256(path) != file.version:
        # The upload is named by a checksum that its content does not have. Delete it, so that the next try uploads it
        # again.
        storage.delete([file.uri])
        raise SourceError(f"{file.name} changed while it was uploaded. Run the task again.")
