"""Which installed packages the user's code uses, and their versions.

The cache's key has the user's own code, but Airflow cannot see what is installed on the cluster. So each part and each
state records the packages that made it, and a job reuses it only if it finds the same versions.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path

from airflow_provider_rayxla.protocol.dataset import Function, Packages

_PYTHON = "python"
# Nodes with and without accelerators have different builds of one release.
_BUILD_FOR_A_DEVICE = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$")
# A function uses these packages through the methods of its batch, whether or not it imports them.
_OF_BATCHES = {"pandas": ["numpy", "pandas"], "numpy": ["numpy"], "pyarrow": ["pyarrow"]}

# The top-level modules that were first imported while the user's code ran in this process.
_imported_by_user: set[str] = set()


@contextmanager
def running_user_code() -> Iterator[None]:
    """Record what is imported during the block, including dynamic imports and what those packages import in turn."""
    before = set(sys.modules)
    try:
        yield
    finally:
        new = {name: sys.modules.get(name) for name in set(sys.modules) - before if name.isidentifier()}
        # Some extensions list a submodule under a top-level name too, by which no other process could find it.
        specs = {name: getattr(module, "__spec__", None) for name, module in new.items()}
        _imported_by_user.update(name for name, spec in specs.items() if spec and spec.name == name)


def named_in(files: Iterable[str]) -> Iterator[str]:
    """The modules in the files' import statements. `running_user_code` misses those that were already imported."""
    for file in files:
        # `working_dir` may hold scripts that nothing imports, and that do not even parse.
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(Path(file).read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module


class PackageUse:
    """The packages of one function and the task's `imports`. The current folder must hold the function's code."""

    def __init__(self, function: Function | None, imports: list[str], batch_format: str) -> None:
        modules, self._own, self._always = list(imports), set[str](), set[str]()
        if function:
            files = [file for file in function.code if file.endswith(".py")]
            modules += [function.reference.partition(":")[0], *named_in(files)]
            self._own = {Path(file).parts[0].removesuffix(".py") for file in files}
            self._always = {_PYTHON, *_OF_BATCHES[batch_format]}
        self._named = {module.partition(".")[0] for module in modules}
        self._versions: Packages = {}

    def so_far(self) -> Packages:
        """The versions of the packages that the function has used up to now."""
        if not self._named:
            return {}
        imported = (self._named | _imported_by_user) & set(sys.modules)
        names = self._always | imported - self._own - sys.stdlib_module_names - {__name__.partition(".")[0]}
        self._versions |= installed(names - self._versions.keys())
        return dict(sorted(self._versions.items()))


def installed(names: Iterable[str]) -> Packages:
    """The versions of those top-level modules that this process can find. None of them is imported."""
    versions: Packages = {}
    for name in names:
        if name == _PYTHON:
            versions[name] = "{}.{}".format(*sys.version_info)
        elif places := _places_of(name):
            versions[name] = _release(places) or _checksum(places)
    return versions


def _places_of(name: str) -> list[Path]:
    """A package's folders, or a module's file."""
    with suppress(ValueError):
        if spec := util.find_spec(name):
            return [Path(place) for place in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


def is_installed(file: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def without_device(version: str) -> str:
    return _BUILD_FOR_A_DEVICE.sub("", version)


@cache
def _providers(folder: Path, modified: int) -> dict[str, list[metadata.Distribution]]:
    """The distributions that have installed each entry of a folder. An installation changes `modified`.

    `packages_distributions` would say the same, but parses every list of files, which takes seconds.
    """
    found: dict[str, list[metadata.Distribution]] = {}
    for distribution in metadata.distributions(path=[str(folder)]):
        for entry in set(re.findall(r"\n([^/,\n]+)", "\n" + (distribution.read_text("RECORD") or ""))):
            found.setdefault(entry, []).append(distribution)
    return found


def _distributions(places: list[Path]) -> list[metadata.Distribution]:
    there = (place for place in places if place.exists())
    return [one for at in there for one in _providers(at.parent, at.parent.stat().st_mtime_ns).get(at.name, [])]


def _release(places: list[Path]) -> str:
    """The version of what was installed at `places`. It is empty if that does not tell which code is there."""
    found = _distributions(places)
    # A repository or a folder can be installed again with other code, and keep its version.
    if any(re.search("vcs_info|dir_info", one.read_text("direct_url.json") or "") for one in found):
        return ""
    return ", ".join(sorted({without_device(one.version) for one in found}))


def requirements(modules: Iterable[str]) -> dict[str, str]:
    """The versions of the distributions that provide these modules, and of all that those require on every platform."""
    waiting = [one for name in modules for one in _distributions(_places_of(name))]
    found: dict[str, str] = {}
    asked: set[str] = set()
    while waiting:
        about = waiting.pop().metadata
        found[re.sub(r"[-_.]+", "-", about["Name"]).lower()] = without_device(about["Version"])
        needed = {re.split(r"[^\w.-]", line)[0] for line in about.get_all("Requires-Dist") or () if ";" not in line}
        for name in needed - asked:
            with suppress(metadata.PackageNotFoundError):
                waiting.append(metadata.distribution(name))
        asked |= needed
    return dict(sorted(found.items()))


def _checksum(places: list[Path]) -> str:
    """For code with no version to go by, such as an editable install or a folder on PYTHONPATH."""
    checksum = hashlib.sha256()
    for place in places:
        for file in sorted([*place.rglob("*.py"), *place.rglob("*.so")]) if place.is_dir() else [place]:
            if file.is_file():
                checksum.update(file.read_bytes())
    return f"checksum {checksum.hexdigest()[:12]}"
