"""Object arguments: files that reach a model as keywords, and the record that lets a checkpoint find them again."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, RayXLAError, SourceError
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store.backends.base import Entry, file_sha256
from airflow_provider_rayxla.store.backends.storage import Storage, check_uri, in_parallel, is_remote
from airflow_provider_rayxla.store.datasets import states
from airflow_provider_rayxla.store.root import Store

TENSOR_SUFFIXES = (".pt", ".pth", ".safetensors")


def stage(store: Store, base: Path, name: str, uri: str) -> ObjectArgument:
    """On the Airflow side: record an argument's current version, and upload it if only this worker can see it."""
    local = "://" not in uri.removeprefix("file://") and not uri.startswith(f"{store.root}/")
    uri = upload(store, base / uri.removeprefix("file://"), name) if local else check_uri(uri, f"object_args[{name!r}]")
    entries = list_files(store.storage, uri)
    if not entries:
        hint = "" if uri.endswith("/") else " A folder's URI must end in '/'."
        raise SourceError(f"object_args[{name!r}] is {uri}, where there is nothing.{hint}")
    return {
        "uri": uri,
        "size": sum(entry.size for entry in entries.values()),
        "version": version_of(store, uri, entries),
    }


def _is_named_by_content(store: Store, uri: str) -> bool:
    return uri.startswith((store.uri("uploads", ""), store.uri("states", "")))


def keep(store: Store, name: str, record: ObjectArgument, downloaded: Path) -> ObjectArgument:
    """Copy an argument into the store, so that a model still loads after the original has been overwritten."""
    if _is_named_by_content(store, record["uri"]):
        return record
    return {**record, "copy_uri": upload(store, downloaded, name)}


def source_of(record: ObjectArgument) -> str:
    """Where to read an argument. Checkpoints of releases before 0.3 have no copy."""
    return record.get("copy_uri", record["uri"])


def version_of(store: Store, uri: str, entries: dict[str, Entry]) -> str:
    # The content's name is the version. A second upload may change the ETag.
    if _is_named_by_content(store, uri):
        return digest(store.relative(uri))
    return digest({name: [entry.size, entry.etag] for name, entry in entries.items()})


def upload(store: Store, path: Path, name: str) -> str:
    if path.is_file():
        return store.put(store.upload_uri(file_sha256(path), path.name), path)
    files = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if file.is_file()}
    if not files:
        raise ConfigurationError(f"object_args[{name!r}] is {path}, but the Airflow worker has no file there.")
    folder = store.upload_uri(digest({key: file_sha256(file) for key, file in files.items()}), "")
    store.mark_used(folder)
    in_parallel(lambda key: store.put(folder + key, files[key], marked=True), files, threads=4)
    return folder


def file_name(uri: str) -> str:
    """The name of a file argument within its folder on a node. It is empty for an argument that is a folder."""
    return uri.rpartition("/")[2]


def folder_key(checksum: str, name: str) -> str:
    return digest([checksum, name]) if name else checksum


def list_files(storage: Storage, uri: str) -> dict[str, Entry]:
    """A folder's files by relative name, or a single file under the name ''."""
    if not uri.endswith("/"):
        return {"": entry} if (entry := storage.stat(uri)) else {}
    entries = {entry.uri.removeprefix(uri): entry for entry in storage.list(uri)}
    if not is_remote(uri):
        return entries
    for name in entries:
        if name.startswith("/") or ".." in name.split("/"):
            raise DataError(f"{uri}{name} cannot become a file: its key would lead out of the folder.")
    return entries


def fetch(storage: Storage, uri: str, target: Path, entries: dict[str, Entry]) -> str:
    """Download a file or folder to `target`, and return its checksum."""

    def one(name: str) -> str:
        path = target / name if name else target
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.download(entries[name].uri, path, entries[name].etag)
        return file_sha256(path)

    sums = dict(zip(entries, in_parallel(one, entries, threads=4), strict=True))
    return digest(sums) if uri.endswith("/") else sums[""]


def download(storage: Storage, name: str, record: ObjectArgument, target: Path) -> Path:
    """Download what a model was trained with, or refuse if that is no longer there."""
    uri = source_of(record)
    entries = list_files(storage, uri)
    check_unchanged(name, record, fetch(storage, uri, target, entries) if entries else None)
    return target


def check_unchanged(name: str, record: ObjectArgument, checksum: str | None) -> None:
    if checksum != record["sha256"]:
        raise DataError(
            f"The object argument {name!r} at {source_of(record)} {'has changed' if checksum else 'is gone'} since "
            "the model was trained with it. Put the original back, or train again."
        )


def _npy(path: Path) -> Any:
    import numpy as np

    return np.asarray(np.load(path, mmap_mode="c", allow_pickle=False))


def _npz(path: Path) -> Any:
    import numpy as np

    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _parquet(path: Path) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(path).read()


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".parquet": _parquet,
    ".json": lambda path: json.loads(path.read_bytes()),
}


def decode(uri: str, path: Path, read_tensors: Callable[[Path, str], Any]) -> Any:
    """A downloaded file as the value that the model gets. The URI's ending decides; unknown ones give bytes."""
    suffix = Path(uri).suffix.lower()
    try:
        if suffix == states.SUFFIX:
            return states.decode_state(path.read_bytes(), uri)
        return read_tensors(path, suffix) if suffix in TENSOR_SUFFIXES else _READERS.get(suffix, Path.read_bytes)(path)
    except (RayXLAError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DataError(f"{uri} cannot be read as {suffix} (pickled objects are never loaded): {cause}") from None
