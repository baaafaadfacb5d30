"""Which files of a `working_dir` are the job's code."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from airflow_provider_rayxla.jobs.packaging.ignore_rules import IGNORE_FILES, IgnoreRules
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.secrets import hide_in_urls
from airflow_provider_rayxla.store.backends.base import format_bytes

# Ray refuses a larger upload.
MAX_BYTES = 100 << 20

_NEVER = (".git", ".hg", ".svn", "__pycache__", "*.pyc", ".DS_Store", ".ipynb_checkpoints", ".tox", ".nox", ".*_cache")
_FOR_SECRETS = re.compile(
    r"(?!.*\.(example|sample|template|dist)$)"
    r"(\.env(rc|s)?([._-].*)?|.*\.env|\.flaskenv|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|aws|ssh))",
    re.I,
)
_FOR_INSTALLERS = GitIgnoreSpec.from_lines(
    [
        *("*requirements*.txt", "*constraints*.txt", "pip.conf", "pip.ini", "setup.cfg", "tox.ini", "Dockerfile*"),
        *("pyproject.toml", "uv.toml", "pixi.toml", "pylock*.toml", "Pipfile", "*.lock"),
        *(".condarc", "*env*.yml", "*env*.yaml", "*conda*.yml", "*conda*.yaml"),
    ]
)
# A requirements file can have any name. These are the lines by which one is told from a list of links.
_REQUIREMENT = re.compile(r"\s*(--?[a-z-]+[ =]|[\w.,\[\]-]+\s*@\s*[\w+]+://|\w+\+\w+://|\w+://\S+\.(whl|tar\.gz)\b)")


@dataclass(frozen=True)
class Code:
    """The files of a `working_dir`, by relative name."""

    files: dict[str, Path] = field(default_factory=dict)
    # Installers' files with credentials in a URL. They are not in `files`.
    with_tokens: dict[str, Path] = field(default_factory=dict)
    # The files and folders that were left out because they may hold secrets, although no rule inside `working_dir`
    # excludes them.
    left_out: list[str] = field(default_factory=list)


def _walk(
    folder: Path, base: str, rules: IgnoreRules, above: frozenset[Path], ignored: str | None = None
) -> Iterator[tuple[str, Path, str | None]]:
    """Yield each file's relative name, its path, and the name of the file or folder that excludes it, or None.

    `ignored` is that last value for `folder` itself.
    """
    rules = rules.entering(folder, base)
    for path in sorted(folder.iterdir()):
        name = f"{base}{path.name}/" if path.is_dir() else base + path.name
        if rules.ignore(name) and not rules.reach_into(name):
            continue
        reason = None if rules.bring_back(name) else ignored or (name if rules.repository_ignores(name) else None)
        if path.is_dir():
            is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()
            if not (is_environment or path.resolve() in above):
                yield from _walk(path, name, rules, above | {path.resolve()}, name if rules.ignore(name) else reason)
        elif path.is_file() and path.name not in IGNORE_FILES:
            secret = [part for part in name.split("/") if _FOR_SECRETS.fullmatch(part)]
            wanted = not (secret and rules.for_store) or rules.bring_back(name, naming=secret)
            yield name, path, reason or (None if wanted else name)


def _has_token(name: str, path: Path) -> bool:
    known = _FOR_INSTALLERS.match_file(name)
    if not known and path.suffix not in ("", ".txt", ".in", ".pip"):
        return False
    lines = (line for line in path.read_text("utf-8-sig", errors="replace").splitlines() if "://" in line)
    return any(hide_in_urls(line) != line for line in lines if known or _REQUIREMENT.match(line))


def _check_size(folder: Path, files: dict[str, Path]) -> None:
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


def list_code(folder: Path, excludes: Sequence[str] = (), *, for_store: bool = True) -> Code:
    """List the files to send. They are searched for secrets only if they will also be stored (`for_store`)."""
    if not folder.is_dir():
        raise ConfigurationError(f"working_dir {folder} is not a folder. A relative one starts at the DAG file.")
    rules = IgnoreRules.of(folder, [*_NEVER, *excludes], for_store=for_store)
    found = list(_walk(folder, "", rules, frozenset({folder.resolve()})))
    files = {name: path for name, path, left_out in found if not left_out}
    _check_size(folder, files)
    with_tokens = {name: path for name, path in files.items() if for_store and _has_token(name, path)}
    return Code(
        {name: path for name, path in files.items() if name not in with_tokens},
        with_tokens,
        list(dict.fromkeys(left_out for _, _, left_out in found if left_out)),
    )
