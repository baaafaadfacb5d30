"""Recognizing a full disk behind an error, and saying which one it is."""

import errno
import os
import re
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from airflow_provider_rayxla.protocol.errors import DiskFullError
from airflow_provider_rayxla.store.backends.base import format_bytes

CACHE_VARIABLE = "RAYXLA_CACHE_DIR"
# PyTorch, NumPy and Arrow report it in words alone.
_WORDS = re.compile(
    r"No space left on device|Disk quota exceeded|inline_container.*(unexpected pos|file write failed)"
    r"|^\d+ requested and \d+ written"
)


def is_full_disk(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_own = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(_WORDS.search(str(error)[:2000]))
    return is_own or is_full_disk(error.__cause__)


def _described(folder: str) -> str:
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return f"{folder} has {format_bytes(usage.free)} free of {format_bytes(usage.total)}"
    return f"{folder} is full"


def full_disk(error: BaseException) -> DiskFullError:
    """An error seldom names its file, so each folder that may be at fault is named, with its setting."""
    temporary = tempfile.gettempdir()
    settings = {temporary: "TMPDIR"} | ({cache: CACHE_VARIABLE} if (cache := os.environ.get(CACHE_VARIABLE)) else {})
    file = str(getattr(error, "filename2", None) or getattr(error, "filename", None) or "")
    if inside := [folder for folder in settings if file and Path(file).is_relative_to(folder)]:
        settings = {(folder := max(inside, key=len)): settings[folder]}
    elif file:
        return DiskFullError(
            f"The disk of {file} on {socket.gethostname()} is full: {_described(str(Path(file).parent))}."
        )
    return DiskFullError(
        f"A disk of the node {socket.gethostname()} is full. With the unfinished file removed, "
        f"{' and '.join(map(_described, settings))}. Free some room, or set {' or '.join(settings.values())} to a "
        "folder on a larger disk, in runtime_env['env_vars']."
    )
