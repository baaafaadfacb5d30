"""What can be known about the user's code without running it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.store.backends.base import file_sha256

# Code that uses one of these can reach modules that no import statement names.
_DYNAMIC_NAMES = {"__import__", "exec", "eval"}
_DYNAMIC_MODULES = {"importlib", "runpy", "pkgutil", "pydoc", "pickle", "cloudpickle", "dill", "joblib", "subprocess"}


def _parse(path: Path) -> ast.Module | None:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        # The cluster's Python may be newer than this one.
        return None


def module_file(files: Mapping[str, Path], module: str) -> str | None:
    base = module.replace(".", "/")
    return next((name for name in (f"{base}/__init__.py", f"{base}.py") if name in files), None)


def _bound_names(tree: ast.Module) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id in ("globals", "setattr")):
            names.add(node.id)
    return names


def check_reference(files: Mapping[str, Path], reference: str, argument: str) -> None:
    """Refuse a `module:attribute` whose module is in `working_dir` and surely lacks the attribute."""
    module, _, attribute = reference.partition(":")
    name = module_file(files, module)
    tree = _parse(files[name]) if name else None
    if tree is None:
        return
    bound, first = _bound_names(tree), attribute.partition(".")[0]
    if not bound & {first, "*", "__getattr__", "globals", "setattr"}:
        raise ConfigurationError(
            f"{argument} is {reference!r}, but {name} has no {first!r}.{did_you_mean(first, bound)}"
        )


def _imports(tree: ast.Module, name: str) -> Iterator[str]:
    package = name.split("/")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = [*base, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)


def _is_dynamic(tree: ast.Module, imports: list[str]) -> bool:
    if any(module.partition(".")[0] in _DYNAMIC_MODULES or module == "sys.path" for module in imports):
        return True
    return any(
        (isinstance(node, ast.Name) and node.id in _DYNAMIC_NAMES)
        or (isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.path", "site.addsitedir"))
        for node in ast.walk(tree)
    )


def _files_for(files: Mapping[str, Path], module: str) -> Iterator[str]:
    """The files that importing `module` runs: its packages' too, and for `package.*` every submodule."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        if name := module_file(files, ".".join(parts[:length])):
            yield name
    if parts[-1] == "*":
        folder = "/".join(parts[:-1]) + "/"
        yield from (name for name in files if name.startswith(folder) and name.endswith(".py"))


def reachable(files: Mapping[str, Path], modules: Iterable[str]) -> dict[str, Path]:
    """The files that can influence `modules`: what they import from `files`, and every file that is not Python."""
    waiting = [name for module in modules for name in _files_for(files, module)]
    if not waiting:
        return {}
    found = {name for name in files if not name.endswith(".py")}
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        found.add(name)
        tree = _parse(files[name])
        imports = list(_imports(tree, name)) if tree else []
        if tree is None or _is_dynamic(tree, imports):
            return dict(files)
        waiting.extend(file for module in imports for file in _files_for(files, module))
    return {name: files[name] for name in sorted(found)}


def checksums(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: file_sha256(path)[:32] for name, path in sorted(files.items())}
