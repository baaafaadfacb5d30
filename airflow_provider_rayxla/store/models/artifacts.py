"""Mirroring a local folder, into which loggers and the user's code write, to a folder of the store."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel

# A file's size and its modification time in nanoseconds.
Stamp = tuple[int, int]


class Mirror:
    """Uploads the files that are written to `folder` after this object was made.

    `uri` ends in a slash. `skip` lists what belongs to something else: local folders as paths, and entries directly
    below `uri` as names.
    """

    def __init__(self, storage: Storage, folder: Path, uri: str, skip: Collection[Path | str] = ()) -> None:
        self.storage, self.folder, self.uri, self.skip = storage, folder, uri, skip
        self._known = self.scan()
        self._stored: set[str] = set()

    def scan(self) -> dict[str, Stamp]:
        found = {}
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if name != "__pycache__" and Path(parent, name) not in self.skip]
            for path in (Path(parent, name) for name in files):
                with suppress(OSError):
                    # A symlink that points outside the folder is taken to be input data, and is not uploaded.
                    if path.is_file() and (not path.is_symlink() or path.resolve().is_relative_to(self.folder)):
                        found[path.relative_to(self.folder).as_posix()] = path.stat().st_size, path.stat().st_mtime_ns
        return found

    def take_over(self, outer: "Mirror") -> None:
        """If this folder is inside `outer`'s, also upload the files that were written since `outer` was made."""
        if self.folder.is_relative_to(outer.folder):
            prefix = f"{self.folder.relative_to(outer.folder).as_posix()}/"
            self._known = {
                name: stamp for name, stamp in self._known.items() if outer._known.get(prefix + name) == stamp
            }

    def ignore_since(self, before: dict[str, Stamp]) -> None:
        """Do not upload the changes that were made since the scan `before`."""
        self._known |= {name: stamp for name, stamp in self.scan().items() if before.get(name) != stamp}

    def restore(self, suffix: str) -> None:
        """Download the files of earlier attempts.

        If this attempt has already written a file of the same name, the earlier file is saved with `suffix` appended.
        """
        written = {name for name, stamp in self.scan().items() if self._known.get(name) != stamp}

        def fetch(entry: Entry) -> None:
            name = entry.uri.removeprefix(self.uri)
            path = self.folder / name
            if name.partition("/")[0] in self.skip or not path.resolve().is_relative_to(self.folder):
                return
            self._stored.add(name)
            if name not in written and path.exists() and path.stat().st_mtime > entry.modified:
                # The local file is newer: this attempt runs on the same disk as the last one, which wrote lines that
                # were never uploaded. Keep the file, and upload it with the next sync.
                self._known.pop(name, None)
                return
            target = path.with_name(path.name + suffix) if name in written else path
            target.parent.mkdir(parents=True, exist_ok=True)
            self.storage.download(entry.uri, target)
            if name not in written:
                self._known[name] = path.stat().st_size, path.stat().st_mtime_ns
            elif filecmp.cmp(path, target, shallow=False):
                target.unlink()

        in_parallel(fetch, list(self.storage.list(self.uri)), threads=4)

    def has_news(self) -> bool:
        now = self.scan()
        return bool(self._stored - now.keys()) or any(self._known.get(name) != now[name] for name in now)

    def sync(self) -> None:
        now = self.scan()

        def send(name: str) -> None:
            # Upload a copy, because a log file can grow while it is being read.
            with tempfile.TemporaryDirectory(prefix="rayxla-") as scratch:
                try:
                    copy = shutil.copyfile(self.folder / name, Path(scratch, "file"))
                except (FileNotFoundError, PermissionError):
                    return
                self.storage.upload(copy, self.uri + name.encode(errors="replace").decode())
            self._known[name] = now[name]
            self._stored.add(name)

        in_parallel(send, [name for name in now if self._known.get(name) != now[name]], threads=4)
        # Files that were deleted locally are deleted from the store too. But if the whole folder is gone, it was a
        # temporary one, and the store has the only copy of its files.
        gone = self._stored - now.keys() if self.folder.exists() else set()
        self.storage.delete([self.uri + name for name in sorted(gone)])
        self._stored -= gone
        self._known = {name: stamp for name, stamp in self._known.items() if name not in gone}
