"""Code as archives that are named by their content."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.base import format_bytes

# Ray refuses a larger upload.
MAX_BYTES = 100 << 20

_NEVER = (".git", ".hg", ".svn", "__pycache__", "*.pyc", ".DS_Store", ".ipynb_checkpoints", ".tox", ".nox", ".*_cache")
_IGNORE_FILES = (".gitignore", ".rayignore")
_CLUSTER_SIDE = (
    "__init__.py",
    "errors.py",
    "opening.py",
    "cluster",
    "devices",
    "protocol",
    "rows",
    "store",
    "usercode",
    "xla",
)

_Rules = list[tuple[str, GitIgnoreSpec]]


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

    @property
    def package_name(self) -> str:
        return f"_ray_pkg_{hashlib.sha256(self.data).hexdigest()[:32]}.zip"

    @property
    def package_uri(self) -> str:
        return f"gcs://{self.package_name}"


def _ignored(name: str, rules: _Rules) -> bool:
    """As in git, the deepest file with an opinion decides."""
    for base, spec in reversed(rules):
        verdict = spec.check_file(name.removeprefix(base)).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, base: str, rules: _Rules, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    for ignore_file in (folder / name for name in _IGNORE_FILES):
        if ignore_file.is_file():
            lines = ignore_file.read_text("utf-8-sig", errors="replace").splitlines()
            rules = [*rules, (base, GitIgnoreSpec.from_lines(lines))]
    for path in sorted(folder.iterdir()):
        name = base + path.name
        if path.is_dir():
            is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()
            if not (is_environment or path.resolve() in above or _ignored(f"{name}/", rules)):
                yield from _walk(path, f"{name}/", rules, above | {path.resolve()})
        elif path.is_file() and path.name not in _IGNORE_FILES and not _ignored(name, rules):
            yield name, path


def list_code(folder: Path, excludes: Sequence[str] = ()) -> dict[str, Path]:
    """The files of a `working_dir` that go to the cluster, by relative name."""
    if not folder.is_dir():
        raise ConfigurationError(f"working_dir {folder} is not a folder. A relative one starts at the DAG file.")
    rules = [("", GitIgnoreSpec.from_lines([*_NEVER, *excludes]))]
    files = dict(_walk(folder, "", rules, frozenset({folder.resolve()})))
    sizes: Counter[str] = Counter()
    for name, path in files.items():
        top, slash, _ = name.partition("/")
        sizes[top + slash] += path.stat().st_size + 76 + 2 * len(os.fsencode(name))  # with zip's headers
    if sizes.total() >= MAX_BYTES:
        largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(5))
        raise ConfigurationError(
            f"working_dir {folder} holds {format_bytes(sizes.total())}, and Ray takes 100 MiB. Largest: {largest}. "
            "Name them in a .rayignore file, and pass large files through object_args."
        )
    return files


@cache
def cluster_side() -> Archive:
    """The part of this package that runs on the cluster."""
    package = Path(__file__).resolve().parents[2]
    paths = (path for part in _CLUSTER_SIDE for path in (package / part, *(package / part).rglob("*.py")))
    return Archive.of({path.relative_to(package.parent).as_posix(): path for path in paths if path.is_file()})
