"""Folders on this machine's disk that its processes share and make only once."""

import fcntl
import hashlib
import io
import json
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.store.backends.storage import Storage

FOLDER_VARIABLE = "RAYXLA_CACHE_DIR"
_KEEP_SECONDS = 24 * 3600

# A shared lock on each folder in use, which tells other processes not to remove it.
_held: dict[Path, int] = {}


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get(FOLDER_VARIABLE) or Path(tempfile.gettempdir(), f"rayxla-{os.getuid()}"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Code is run from here, so a folder that someone else planted in /tmp must not be trusted.
    if FOLDER_VARIABLE not in os.environ and root.stat().st_uid != os.getuid():
        raise ConfigurationError(f"{root} belongs to another user. Set {FOLDER_VARIABLE} to a folder of your own.")
    (root / name).mkdir(exist_ok=True)
    return root / name


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclusive among processes and threads. The kernel releases it if its holder is killed."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _listing(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.files")


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _has_changed(folder: Path) -> bool:
    """Whether a file was cut short, overwritten or removed since the folder was made, as by a cleaner of /tmp."""
    try:
        return any(_stamp(folder / name) != was for name, was in json.loads(_listing(folder).read_text()).items())
    except (OSError, ValueError):
        return True


def made_once(kind: str, name: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` made, in this process or another. It is never seen half full."""
    folder = cache_folder(kind) / name
    with locked(folder.with_name(f"{name}.lock")):
        if folder not in _held and folder.exists() and _has_changed(folder):
            _remove_if_free(folder)
        if not folder.exists():
            draft = folder.with_name(f"{name}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            files = (path for path in draft.rglob("*") if path.is_file())
            _listing(folder).write_text(json.dumps({str(path.relative_to(draft)): _stamp(path) for path in files}))
            draft.rename(folder)
        os.utime(folder)
        if folder not in _held:
            _held[folder] = os.open(folder, os.O_RDONLY)
            fcntl.flock(_held[folder], fcntl.LOCK_SH)
    _sweep(folder.parent)
    return folder


def release(folder: Path) -> None:
    """This process is done with a folder. The last one to say so removes it."""
    descriptor = _held.pop(folder)
    # Closing alone would leave the lock to a data loader's forked workers.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
    _remove_unless_held(folder)


def wait_for_others(folder: Path) -> None:
    """Until every other process that uses the folder has released it."""
    # Under this lock nobody removes the folder, as one could in the moment between two kinds of lock.
    while True:
        with locked(folder.with_name(f"{folder.name}.lock")):
            try:
                fcntl.flock(_held[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                fcntl.flock(_held[folder], fcntl.LOCK_SH)
        time.sleep(0.05)


def _remove_unless_held(folder: Path) -> None:
    with locked(folder.with_name(f"{folder.name}.lock")):
        _remove_if_free(folder)


def _remove_if_free(folder: Path) -> None:
    with suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft = folder.rename(folder.with_name(f"{folder.name}.partial"))
            shutil.rmtree(draft, ignore_errors=True)
            _listing(folder).unlink()
        finally:
            os.close(descriptor)


def _sweep(parent: Path) -> None:
    for folder in parent.iterdir():
        with suppress(FileNotFoundError):
            if not folder.suffix and time.time() - folder.stat().st_mtime > _KEEP_SECONDS:
                _remove_unless_held(folder)


def read_code(storage: Storage, code_uri: str) -> bytes:
    try:
        data = storage.read(code_uri)
    except FileNotFoundError:
        raise StoreError(f"The archived code {code_uri} is gone from the store.") from None
    # Archives are named by their content, so metadata cannot pass another file off as one.
    if not code_uri.endswith(f"/{hashlib.sha256(data).hexdigest()[:32]}.zip"):
        raise StoreError(f"The archived code {code_uri} is damaged: its checksum does not match its name.")
    return data


def unpacked_code(storage: Storage, code_uri: str) -> Path:
    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(io.BytesIO(read_code(storage, code_uri))) as archive:
            archive.extractall(folder)

    return made_once("code", code_uri.rpartition("/")[2].removesuffix(".zip"), unpack)
