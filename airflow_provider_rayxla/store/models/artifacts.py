"""Keeping a folder of the store like a local one, into which loggers and the user's code write."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel

Stamp = tuple[int, int]


class Mirror:
    """Only what is written after this object was made goes to `uri`, which ends in a slash.

    `skip` has local folders, and names right below `uri`, that belong to something else.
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
                    # A link that leads out of the folder is to data, not to a result.
                    if path.is_file() and (not path.is_symlink() or path.resolve().is_relative_to(self.folder)):
                        found[path.relative_to(self.folder).as_posix()] = path.stat().st_size, path.stat().st_mtime_ns
        return found

    def take_over(self, outer: "Mirror") -> None:
        """If this folder lies in `outer`'s, count as written all that was written since that one was made."""
        if self.folder.is_relative_to(outer.folder):
            prefix = f"{self.folder.relative_to(outer.folder).as_posix()}/"
            self._known = {
                name: stamp for name, stamp in self._known.items() if outer._known.get(prefix + name) == stamp
            }

    def ignore_since(self, before: dict[str, Stamp]) -> None:
        self._known |= {name: stamp for name, stamp in self.scan().items() if before.get(name) != stamp}

    def restore(self, suffix: str) -> None:
        """Fetch what earlier attempts left. A file that this one has already written anew gets `suffix` instead."""
        written = {name for name, stamp in self.scan().items() if self._known.get(name) != stamp}

        def fetch(entry: Entry) -> None:
            name = entry.uri.removeprefix(self.uri)
            path = self.folder / name
            if name.partition("/")[0] in self.skip or not path.resolve().is_relative_to(self.folder):
                return
            self._stored.add(name)
            if name not in written and path.exists() and path.stat().st_mtime > entry.modified:
                # The same disk as before, which has lines that the store never got.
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
            # A copy, because a log grows while it is read.
            with tempfile.TemporaryDirectory(prefix="rayxla-") as scratch:
                try:
                    copy = shutil.copyfile(self.folder / name, Path(scratch, "file"))
                except (FileNotFoundError, PermissionError):
                    return
                self.storage.upload(copy, self.uri + name.encode(errors="replace").decode())
            self._known[name] = now[name]
            self._stored.add(name)

        in_parallel(send, [name for name in now if self._known.get(name) != now[name]], threads=4)
        # A folder that vanished whole was a temporary one, and its files are wanted all the more.
        gone = self._stored - now.keys() if self.folder.exists() else set()
        self.storage.delete([self.uri + name for name in sorted(gone)])
        self._stored -= gone
        self._known = {name: stamp for name, stamp in self._known.items() if name not in gone}
