"""Temporary folders that last as long as the object that reads from them."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class _Process:
    """The owner of the folders that have no other."""


_THIS_PROCESS = _Process()


def _remove(folder: Path, maker: int) -> None:
    # A forked worker of a service inherits the finalizer, and shares the folder.
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def folder_for(owner: object) -> Path:
    """An empty folder that is removed when `owner` is freed, or at exit if that is None."""
    folder = Path(tempfile.mkdtemp(prefix="rayxla-"))
    weakref.finalize(_THIS_PROCESS if owner is None else owner, _remove, folder, os.getpid())
    return folder
