"""The `.gitignore` and `.rayignore` files that apply to a `working_dir`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

IGNORE_FILES = (".gitignore", ".rayignore")

# An unusual file name, used to detect patterns that match everything in a folder.
_ANY_NAME = "\N{SNOWMAN}"


@dataclass(frozen=True)
class _File:
    """The patterns of one ignore file."""

    lines: Sequence[str]
    # For a file inside `working_dir`, its folder relative to `working_dir`.
    base: str = ""
    # For a file above `working_dir`, the path from its folder down to `working_dir`.
    prefix: str = ""

    @cached_property
    def _spec(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self.lines)

    def verdict(self, name: str) -> bool | None:
        return self._spec.check_file(self.prefix + name.removeprefix(self.base)).include


def _verdict(name: str, files: Sequence[_File]) -> bool | None:
    """Whether `name` is ignored, or None if no pattern matches. As in git, the deepest file that matches decides."""
    return next((verdict for file in reversed(files) if (verdict := file.verdict(name)) is not None), None)


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", errors="replace").splitlines() if path.is_file() else []


def _git_folder(root: Path) -> Path:
    """The repository's git folder. In a submodule or a worktree, `.git` is a file that points to it.

    A worktree's folder points in turn to the main one, through its `commondir` file.
    """
    folder = root / "".join(_lines(root / ".git") or [".git"]).removeprefix("gitdir:").strip()
    return folder / "".join(_lines(folder / "commondir"))


def _repository_files(folder: Path) -> list[_File]:
    root = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)
    if root is None:
        return []
    places = [(root, _git_folder(root) / "info" / "exclude")]
    places += [(parent, parent / ".gitignore") for parent in reversed(folder.parents) if parent.is_relative_to(root)]
    files = [
        _File(_lines(path), prefix="".join(f"{part}/" for part in folder.relative_to(place).parts))
        for place, path in places
    ]
    if not (_verdict("", files) or _verdict(f"{_ANY_NAME}.py", files)):
        return files
    # The repository ignores all of `working_dir`, as it would a build folder. Drop the patterns that match everything,
    # and keep those for particular files.
    return [
        replace(file, lines=[line for line in file.lines if replace(file, lines=[line]).verdict(_ANY_NAME) is None])
        for file in files
    ]


@dataclass(frozen=True)
class IgnoreRules:
    """The ignore rules in effect in one folder. Names are relative to `working_dir`, and a folder's ends in a slash."""

    for_store: bool
    # The repository's ignore files above `working_dir`.
    repository: Sequence[_File]
    # The `excludes`, and the ignore files inside `working_dir`.
    own: Sequence[_File]
    # Those of `own` that are `.rayignore` files.
    rayignore: Sequence[_File] = ()

    @classmethod
    def of(cls, folder: Path, excludes: Sequence[str], *, for_store: bool) -> IgnoreRules:
        return cls(for_store, _repository_files(folder.resolve()) if for_store else [], [_File(excludes)])

    def entering(self, folder: Path, base: str) -> IgnoreRules:
        found = {name: _File(lines, base) for name in IGNORE_FILES if (lines := _lines(folder / name))}
        rayignore = [*self.rayignore, found[".rayignore"]] if ".rayignore" in found else self.rayignore
        return replace(self, own=[*self.own, *found.values()], rayignore=rayignore)

    def ignore(self, name: str) -> bool:
        """Whether the rules inside `working_dir` exclude `name`."""
        return bool(_verdict(name, self.own))

    def repository_ignores(self, name: str) -> bool:
        return _verdict(name, self.own) is None and bool(_verdict(name, self.repository))

    def _exceptions(self) -> Iterable[str]:
        lines = ((file.base, line.rstrip()) for file in self.rayignore for line in file.lines)
        return (base + line[1:].lstrip("/") for base, line in lines if line.startswith("!"))

    def reach_into(self, name: str) -> bool:
        """Whether a `!` line of a `.rayignore` names something inside this folder.

        Unlike in git, such a line works even if the folder itself is ignored.
        """
        return name.endswith("/") and any(line.startswith(name) and line != name for line in self._exceptions())

    def bring_back(self, name: str, naming: Sequence[str] = ()) -> bool:
        """Whether a `!` line of a `.rayignore` includes `name`.

        Each part of the path in `naming` must also be matched by a pattern that is more specific than `*`.
        """
        if _verdict(name, self.rayignore) is not False:
            return False
        asked = [part for line in self._exceptions() for part in line.split("/") if part.strip("*")]
        return all(any(fnmatchcase(part, pattern) for pattern in asked) for part in naming)
