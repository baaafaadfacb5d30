"""Reading a folder of many small documents in a few requests."""

import gzip
import json
import zlib
from contextlib import suppress

from airflow_provider_rayxla.protocol.errors import StoreError
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel

INDEX = "_index.gz"
# The index is rewritten once this many files are missing from it.
_MOST_OUTSIDE = 8


def _copies(storage: Storage, uri: str) -> dict[str, list[str]]:
    with suppress(OSError, EOFError, ValueError, TypeError, zlib.error):
        return dict(json.loads(gzip.decompress(storage.read(uri))))
    return {}


def read_folder(storage: Storage, folder: str, *, may_write: bool) -> dict[str, bytes]:
    """The content of the folder's JSON files, by URI.

    An index object holds a copy of each file with its ETag. A copy is used only if the folder's listing shows the same
    ETag, so an index that is outdated, damaged or missing only costs extra requests.
    """
    listed = {entry.uri.removeprefix(f"{folder}/"): entry for entry in storage.list(f"{folder}/")}
    copies = _copies(storage, f"{folder}/{INDEX}") if INDEX in listed else {}
    files = {name: entry for name, entry in listed.items() if name.endswith(".json")}
    found = {name: copy for name, copy in copies.items() if name in files and copy[0] == files[name].etag}

    def read(entry: Entry) -> list[str] | None:
        with suppress(FileNotFoundError):
            return [entry.etag, storage.read(entry.uri).decode("latin-1")]
        return None

    outside = [name for name in files if name not in found]
    found |= {
        name: copy
        for name, copy in zip(outside, in_parallel(read, map(files.__getitem__, outside)), strict=True)
        if copy
    }
    if may_write and len(outside) >= _MOST_OUTSIDE:
        with suppress(StoreError):
            storage.write(f"{folder}/{INDEX}", gzip.compress(json.dumps(found).encode(), compresslevel=3))
    return {entry.uri: found[name][1].encode("latin-1") for name, entry in files.items() if name in found}
