"""Code as archives that are named by their content."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

# The modules and packages that are sent to the cluster with every job.
_CLUSTER_SIDE = (
    "__init__.py",
    "errors.py",
    "opening.py",
    "checkpoints",
    "cluster",
    "data",
    "devices",
    "distributed",
    "models",
    "protocol",
    "store",
    "strategies",
    "upstream",
    "usercode",
    "xla",
)


@dataclass(frozen=True)
class Archive:
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, files: Mapping[str, Path]) -> Archive:
        """Equal files give equal bytes: no timestamps, and no compression, whose output varies with zlib's version."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in sorted(files):
                info = zipfile.ZipInfo(name)
                info.external_attr = (0o100755 if files[name].stat().st_mode & 0o100 else 0o100644) << 16
                archive.writestr(info, files[name].read_bytes())
        return cls(buffer.getvalue())

    def with_files(self, files: Mapping[str, Path]) -> Archive:
        buffer = io.BytesIO(Archive.of(files).data)
        with zipfile.ZipFile(io.BytesIO(self.data)) as own, zipfile.ZipFile(buffer, "a") as archive:
            for info in own.infolist():
                if info.filename not in files:
                    archive.writestr(info, own.read(info))
        return Archive(buffer.getvalue())

    def compressed(self) -> bytes:
        """The archive compressed for the upload to the cluster. Its name is still the checksum of `data`."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self.data)) as own, zipfile.ZipFile(buffer, "w") as archive:
            for info in own.infolist():
                archive.writestr(info, own.read(info), zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    @property
    def package_name(self) -> str:
        return f"_ray_pkg_{hashlib.sha256(self.data).hexdigest()[:32]}.zip"

    @property
    def package_uri(self) -> str:
        return f"gcs://{self.package_name}"


@cache
def cluster_side() -> Archive:
    """The part of this package that runs on the cluster."""
    package = Path(__file__).resolve().parents[2]
    paths = (path for part in _CLUSTER_SIDE for path in (package / part, *(package / part).rglob("*.py")))
    return Archive.of({path.relative_to(package.parent).as_posix(): path for path in paths if path.is_file()})
