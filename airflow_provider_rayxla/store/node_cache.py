"""The cache on this machine's disk. Its entries are files or folders that all of the machine's processes share.

Every entry has the same life:

1. The first process that needs it writes `<entry>.partial` and renames that, so nobody sees half of an entry. Others
   wait on `<entry>.lock`, which exists only for that time.
2. A process that uses the entry holds a shared lock on the entry itself.
3. An entry that nobody holds can be evicted: a folder of `made_once` after a day without use, and a file of a
   `BoundedCache` when its room is needed.

The kernel releases the locks of a process that is killed, and the next process removes the files that it left.
"""

import atexit
import errno
import fcntl
import hashlib
import io
import json
import os
import shutil
import tempfile
import time
import uuid
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.store import disks
from airflow_provider_rayxla.store.backends.storage import Storage

FOLDER_VARIABLE = disks.CACHE_VARIABLE
_KEEP_SECONDS = 24 * 3600
# An eviction frees a tenth more than it must, so that the next few files fit without another listing of the folder.
_AFTER_EVICTION = 0.9

# The files beside an entry: its lock, its draft, and for a folder the size and time of each file in it.
_LOCK, _DRAFT, _LISTING = ".lock", ".partial", ".files"

# The descriptor with which this process holds each folder that it uses.
_held: dict[Path, int] = {}


def cache_folder(kind: str) -> Path:
    """The folder for the entries of one kind."""
    root = Path(os.environ.get(FOLDER_VARIABLE) or Path(tempfile.gettempdir(), f"rayxla-{os.getuid()}"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Code is run from here, so a folder that someone else planted in /tmp must not be trusted.
    if FOLDER_VARIABLE not in os.environ and root.stat().st_uid != os.getuid():
        raise ConfigurationError(f"{root} belongs to another user. Set {FOLDER_VARIABLE} to a folder of your own.")
    (root / kind).mkdir(exist_ok=True)
    return root / kind


# What all entries share


def _beside(entry: Path, suffix: str) -> Path:
    return entry.with_name(entry.name + suffix)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_still_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def _locked(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Keep other processes and threads from making or removing `entry`. Without `wait`, may raise BlockingIOError."""
    path = _beside(entry, _LOCK)
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                # The previous holder has removed the file that this process was waiting on. A lock on that file would
                # not keep out a third process, which creates a new one, so start again.
                if not _is_still_at(path, file.fileno()):
                    continue
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
            finally:
                # Closing the file is not enough: a process that was forked meanwhile would keep the lock.
                fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _draft_of(entry: Path) -> Iterator[Path]:
    """A free path at which to write `entry`, whose lock the caller has. Whatever is there afterwards is deleted."""
    draft = _beside(entry, _DRAFT)
    _delete(draft)
    try:
        yield draft
    except (OSError, RuntimeError) as error:
        if not disks.is_full_disk(error):
            raise
        _delete(draft)
        # For a folder, the listing is written before the entry appears.
        _delete(_beside(entry, _LISTING))
        raise disks.full_disk(OSError(errno.ENOSPC, "", str(draft))) from None
    finally:
        _delete(draft)


@contextmanager
def _ensured(entry: Path, is_usable: Callable[[Path], bool], write: Callable[[Path], object]) -> Iterator[None]:
    """Make `entry` unless it is there and usable. Nobody can remove it during the block, in which to `_hold` it."""
    with _locked(entry):
        if not is_usable(entry):
            with _draft_of(entry) as draft:
                write(draft)
                draft.rename(entry)
        yield


def _hold(entry: Path) -> int:
    """Protect an entry from eviction until the returned descriptor is closed."""
    descriptor = os.open(entry, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _remove_unless_held(entry: Path) -> bool:
    """Remove an entry whose lock the caller has, and say whether that was possible."""
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Renamed first, so that a process that is killed here leaves no half of a folder under the entry's name.
        with _draft_of(entry) as draft:
            entry.rename(draft)
        _delete(_beside(entry, _LISTING))
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def _evict(entry: Path) -> bool:
    """Remove an entry unless a process holds it or is about to, and say whether it was removed."""
    with suppress(BlockingIOError, FileNotFoundError), _locked(entry, wait=False):
        return _remove_unless_held(entry)
    return False


def _remove_leftovers(parent: Path) -> None:
    """Remove the locks, drafts and listings that killed processes have left among the entries of one kind."""
    for path in parent.iterdir():
        if path.suffix not in (_LOCK, _DRAFT, _LISTING):
            continue
        entry = path.with_suffix("")
        if path.suffix == _LISTING and entry.exists():
            continue
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), _locked(entry, wait=False):
            _delete(_beside(entry, _DRAFT))
            if not entry.exists():
                _delete(_beside(entry, _LISTING))


# Folders, which are evicted by age


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _has_changed(folder: Path) -> bool:
    """Whether a file was cut short, overwritten or removed since the folder was made, as by a cleaner of /tmp."""
    try:
        listing = json.loads(_beside(folder, _LISTING).read_text())
        return any(_stamp(folder / name) != stamp for name, stamp in listing.items())
    except (OSError, ValueError):
        return True


def _is_usable_folder(folder: Path) -> bool:
    """A folder that has changed is made again, unless a process still uses it and may have changed it on purpose."""
    if folder not in _held and folder.exists() and _has_changed(folder):
        _remove_unless_held(folder)
    return folder.exists()


def _evict_folders(parent: Path, unused_seconds: float) -> None:
    _remove_leftovers(parent)
    for path in parent.iterdir():
        with suppress(FileNotFoundError):
            if not path.suffix and path.is_dir() and time.time() - path.stat().st_mtime >= unused_seconds:
                _evict(path)


def made_once(kind: str, name: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` has filled, in this process or another. This process holds it until `release`."""
    folder = cache_folder(kind) / name

    def write(draft: Path) -> None:
        draft.mkdir()
        fill(draft)
        listing = {str(path.relative_to(draft)): _stamp(path) for path in draft.rglob("*") if path.is_file()}
        _beside(folder, _LISTING).write_text(json.dumps(listing))

    with _ensured(folder, _is_usable_folder, write):
        os.utime(folder)
        if folder not in _held:
            _held[folder] = _hold(folder)
    _evict_folders(folder.parent, _KEEP_SECONDS)
    return folder


def release(folder: Path) -> None:
    """Stop holding a folder of `made_once`. The last process to do so removes it."""
    descriptor = _held.pop(folder)
    # Closing the descriptor is not enough: a data loader's forked workers would keep the lock.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
    with suppress(FileNotFoundError), _locked(folder):
        _remove_unless_held(folder)


def let_go(folder: Path) -> None:
    """Stop holding a folder of `made_once`, and leave it to be evicted. Forked children still hold it."""
    if (descriptor := _held.pop(folder, None)) is not None:
        os.close(descriptor)


def wait_for_others(folder: Path) -> None:
    """Wait until every other process that holds the folder has released it."""
    while True:
        # A failed attempt to make a shared lock exclusive drops it. The entry's lock prevents an eviction meanwhile.
        with _locked(folder):
            try:
                fcntl.flock(_held[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                fcntl.flock(_held[folder], fcntl.LOCK_SH)
        time.sleep(0.05)


def private_folder() -> Path:
    """An empty folder for this process alone. It is removed at exit or, after a kill, when another is asked for."""
    _evict_folders(cache_folder("private"), unused_seconds=0)
    folder, owner = made_once("private", uuid.uuid4().hex, lambda draft: None), os.getpid()

    def release_at_exit() -> None:
        # A forked process, such as a data loader's worker, inherits the exit handlers.
        if os.getpid() == owner:
            release(folder)

    atexit.register(release_at_exit)
    return folder


# Files, which are evicted by size


class HeldFile:
    """A file of a `BoundedCache`, which is not evicted for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, os.close, _hold(path))


class BoundedCache:
    """Files that share a limit on their total size. The least recently used are evicted first.

    The files are those with one of the `suffixes`. The environment variable `limit_variable` sets the limit. Without
    it, they may take half of the disk that is free or already theirs, up to `default_max_bytes`. `reserved` bytes of
    the limit are kept free for temporary files.
    """

    def __init__(self, kind: str, suffixes: tuple[str, ...], limit_variable: str, default_max_bytes: int) -> None:
        self.folder = cache_folder(kind)
        self.reserved = 0
        # How often this object has had to look up the size of every file.
        self.listings = 0
        self._suffixes, self._limit_variable, self._default_max_bytes = suffixes, limit_variable, default_max_bytes
        self._total_file = self.folder / "used"
        _remove_leftovers(self.folder)

    def file(self, name: str, is_usable: Callable[[Path], bool], write: Callable[[Path], object]) -> HeldFile:
        """The file that `write` has written, in this process or another. It is written again unless `is_usable`."""
        path = self.folder / name

        def write_within_limit(draft: Path) -> None:
            write(draft)
            self.make_room(draft.stat().st_size)

        with _ensured(path, is_usable, write_within_limit):
            # The access time is the time of last use. Many file systems do not update it themselves.
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return HeldFile(path)

    @contextmanager
    def temporary_file(self) -> Iterator[Path]:
        """A path for a file that is not shared, and that is deleted after the block."""
        entry = self.folder / uuid.uuid4().hex
        with _locked(entry), _draft_of(entry) as draft:
            yield draft

    def limit(self, used: int | None = None) -> int:
        if given := os.environ.get(self._limit_variable):
            return int(given)
        available = shutil.disk_usage(self.folder).free + (self._used() if used is None else used)
        return min(self._default_max_bytes, available // 2)

    def make_room(self, needed: int) -> None:
        """Evict what is necessary for `needed` more bytes, and count them as used."""
        with _locked(self._total_file):
            used = self._used()
            room = self.limit(used) - self.reserved - needed
            if used > room:
                used = self._shrink_to(room)
            self._total_file.write_text(str(used + needed))

    def _used(self) -> int:
        """The running total of all processes. If files were deleted by hand, it is too high until the next eviction."""
        try:
            return int(self._total_file.read_bytes())
        except (FileNotFoundError, ValueError):
            return sum(size for _, size, _ in self._files())

    def _files(self) -> list[tuple[int, int, Path]]:
        """Each file's time of last use, size and path, with the least recently used first."""
        self.listings += 1
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix in self._suffixes:
                    status = path.stat()
                    files.append((status.st_atime_ns, status.st_size, path))
        return sorted(files)

    def _shrink_to(self, room: int) -> int:
        """Evict files until the rest fit into `room` or are all held. Returns the size of the rest."""
        files = self._files()
        used = sum(size for _, size, _ in files)
        if used <= room:
            return used
        for _, size, path in files:
            if used <= room * _AFTER_EVICTION:
                break
            if _evict(path):
                used -= size
        return used


# Archives of the user's code


def read_code(storage: Storage, code_uri: str) -> bytes:
    try:
        data = storage.read(code_uri)
    except FileNotFoundError:
        raise StoreError(f"The archived code {code_uri} is gone from the store.") from None
    # An archive is named by its checksum. Checking it keeps a checkpoint's metadata from naming any other file as code.
    if not code_uri.endswith(f"/{hashlib.sha256(data).hexdigest()[:32]}.zip"):
        raise StoreError(f"The archived code {code_uri} is damaged: its checksum does not match its name.")
    return data


def unpack_code(storage: Storage, code_uri: str, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(read_code(storage, code_uri))) as archive:
        archive.extractall(folder)


def unpacked_code(storage: Storage, code_uri: str) -> Path:
    """The machine's shared copy of an archive's files."""
    checksum = code_uri.rpartition("/")[2].removesuffix(".zip")
    return made_once("code", checksum, partial(unpack_code, storage, code_uri))
