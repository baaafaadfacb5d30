"""Running an archive of the user's code in a process whose own code is something else, which is called the host.

The host may be a service, or a job whose `working_dir` is another version of the same project. So the host and any
number of archives may all have a module of one name, and each must get its own. `ArchivedCode` offers:

- `import_module` and `run_as_main`. An archive's modules are loaded below a package of their own, such as
  `<this module>.code_<checksum>.models`, and their import statements are redirected there. The host's `sys.modules` and
  `sys.path` keep their meaning in every thread.
- `entered`, which makes the archive's folder the current one, so that relative paths find its data files.
- `shadowing_host`, for libraries such as pickle that import by name, where the host has that name too.
"""

from __future__ import annotations

import builtins
import importlib
import shutil
import sys
import sysconfig
import tempfile
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.abc import Loader
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage

# This makes the module a package, the parent of all archives. A spawned process that unpickles an object of an archived
# class therefore imports this module first, and with it the finder that knows where the class is.
__path__: list[str] = []
_PREFIX = f"{__name__}.code_"
_opened: dict[str, ArchivedCode] = {}
# The archive that shadows the host's modules in this thread.
_shadowing: ContextVar[ArchivedCode | None] = ContextVar("shadowing", default=None)

# Held by a thread while it lends the user's code something of which the process has only one: the current folder,
# `sys.argv`, `__main__` or the global RNGs. One lock serves them all, because they are borrowed in different orders.
PROCESS_LOCK = threading.RLock()
# Guards the count of an archive's users. It is reentrant, because the garbage collector may end a user at any moment.
_counting = threading.RLock()


def archived_code(storage: Storage, code_uri: str, user: object = None) -> ArchivedCode:
    """The archive at `code_uri`, unpacked. A process has one for each archive.

    It is unloaded once all its `user`s are gone. If any caller names none, it stays for the life of the process.
    """
    with _counting:
        code = _open(node_cache.unpacked_code(storage, code_uri))
        code.users += 1
    if user is not None:
        weakref.finalize(user, _leave, code).atexit = False
    return code


def _open(folder: Path) -> ArchivedCode:
    return _opened.setdefault(folder.name, ArchivedCode(folder))


def _leave(code: ArchivedCode) -> None:
    with _counting:
        code.users -= 1
        if code.users:
            return
        del _opened[code.folder.name]
        for name in list(sys.modules):
            if name == code.package or name.startswith(f"{code.package}."):
                del sys.modules[name]
        # Importing a package has made it an attribute of its parent, which is this module.
        globals().pop(code.package.rpartition(".")[2], None)
        node_cache.let_go(node_cache.cache_folder("code") / code.folder.name)


class ArchivedCode:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.package = _PREFIX + folder.name
        self.users = 0
        # During `shadowing_host`, the top-level modules that both the archive and the host have.
        self.shadows: set[str] = set()
        self._host_path = list(sys.path)
        self._views = {
            "sys": _view(sys, path=[str(self.folder), *sys.path]),
            "importlib": _view(importlib, import_module=self.import_module),
        }
        self._builtins = {**vars(builtins), "__import__": self._import}
        # The answers of `_owns`, with the search path for which they hold.
        self._known: tuple[list[Any], dict[tuple[str, ...], bool]] = ([], {})

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Import what `importlib.import_module` would in a job with this archive as its `working_dir`."""
        name = resolve_name(name, package)
        if self._owns(name):
            return self._load(name)
        return self._views.get(name) or importlib.import_module(name)

    def run_as_main(self, name: str) -> None:
        """Run one of the archive's files as `python <name>` would in such a job."""
        file, main = self.folder / name, ModuleType("__main__")
        vars(main).update(__file__=str(file), __builtins__=self._builtins)
        if str(file.parent) not in self._views["sys"].path:
            self._views["sys"].path.insert(0, str(file.parent))
        with self.shadowing_host():
            hosts_main, sys.modules["__main__"] = sys.modules["__main__"], main
            try:
                exec(compile(file.read_bytes(), file, "exec"), vars(main))
            finally:
                sys.modules["__main__"] = hosts_main

    @cached_property
    def has_data_files(self) -> bool:
        return any(path.is_file() and path.suffix not in (".py", ".pyc") for path in self.folder.rglob("*"))

    @contextmanager
    def entered(self, *, copy: bool = False) -> Iterator[None]:
        """Make the archive's folder the current one. Other threads that enter an archive wait for the block to end.

        The folder is shared by the machine's processes. Code that writes to relative paths gets a temporary `copy`.
        """
        with ExitStack() as stack:
            folder = self.folder
            if copy:
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                folder = shutil.copytree(folder, Path(scratch, "working_dir"))
            with PROCESS_LOCK, chdir(folder):
                yield

    @contextmanager
    def shadowing_host(self) -> Iterator[None]:
        """Within the block, a library that imports by name gets the archive's module even if the host has one too.

        The host's modules of those names are out of `sys.modules` meanwhile, so this is not for a service's requests.
        """
        with PROCESS_LOCK:
            if _shadowing.get() is self:
                yield
                return
            entries = (entry for folder in self.search_path() for entry in Path(folder).iterdir())
            names = {entry.name.removesuffix(".py") for entry in entries}
            self.shadows = {
                name for name in names if name.isidentifier() and self._owns(name) and _find_elsewhere(name)
            }
            hosts_modules = {name: sys.modules.pop(name) for name in self._shadowed()}
            token = _shadowing.set(self)
            try:
                yield
            finally:
                _shadowing.reset(token)
                for name in self._shadowed():
                    del sys.modules[name]
                sys.modules.update(hosts_modules)
                self.shadows = set()

    def _shadowed(self) -> list[str]:
        return [key for key in list(sys.modules) if key.partition(".")[0] in self.shadows]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        # C code, such as pickle's, passes these arguments. It ignores the result and looks the plain name up in
        # `sys.modules`, so it must go through the ordinary import.
        from_c = fromlist == [] and globals is locals
        if level or from_c or not self._owns(name, fromlist or ()):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._views[module.__name__] if module is sys or module is importlib else module
        module = self._load(name, fromlist or ())
        return module if fromlist else sys.modules[f"{self.package}.{name.partition('.')[0]}"]

    def _load(self, name: str, fromlist: Sequence[str] = ()) -> ModuleType:
        try:
            builtins.__import__(f"{self.package}.{name}", fromlist=fromlist)
        except ImportError as error:
            error.msg = error.msg and str(error.msg).replace(f"{self.package}.", "")
            error.name = error.name and error.name.removeprefix(f"{self.package}.")
            raise
        return sys.modules[f"{self.package}.{name}"]

    def _owns(self, name: str, fromlist: Sequence[str] = ()) -> bool:
        """Whether the archive's code gets the module `name` from the archive, and not from the host."""
        path, known = self._known
        if path != self._views["sys"].path:
            path, known = list(self._views["sys"].path), {}
            # Folders outside the archive that its code has put on the path hold libraries, which are shared.
            sys.path.extend(str(entry) for entry in path if self._is_added_outside(entry))
            self._known = path, known
        key = (*name.split("."), *fromlist)[:2]
        if key not in known:
            known[key] = self._provides(*key)
        return known[key]

    def _is_added_outside(self, entry: Any) -> bool:
        return entry not in self._host_path and str(entry) not in sys.path and not self._inside([entry])

    def _inside(self, entries: Iterable[Any]) -> list[str]:
        """The entries of a search path that lead into the archive. Relative ones start at its folder, as in a job."""
        added = ((self.folder / entry).resolve() for entry in entries if entry not in self._host_path)
        return [str(folder) for folder in added if folder.is_relative_to(self.folder) and folder.is_dir()]

    def search_path(self) -> list[str]:
        return list(dict.fromkeys([*self._inside(self._views["sys"].path), str(self.folder)]))

    def _provides(self, top: str, child: str = "*") -> bool:
        """Whether Python found `top.child` in the archive during the job, where only installed packages competed."""
        if top == __name__.partition(".")[0] or BuiltinImporter.find_spec(top) or FrozenImporter.find_spec(top):
            return False
        own = PathFinder.find_spec(top, self.search_path())
        if own is None:
            return False
        other = _find_elsewhere(top)
        if other is None:
            return True
        if own.origin:
            path = self._views["sys"].path
            first = next((index for index, entry in enumerate(path) if entry in self._host_path), len(path))
            ahead = PathFinder.find_spec(top, [str(self.folder), *self._inside(path[:first])])
            return bool(ahead and ahead.origin) or not _is_installed(other)
        # A folder without __init__.py is a namespace package. An installed regular package takes precedence over it,
        # and other namespace packages of that name are merged with it.
        folders = list(own.submodule_search_locations or ())
        if other.origin:
            return not _is_installed(other) and any(any(Path(folder).rglob("*.py")) for folder in folders)
        return child == "*" or PathFinder.find_spec(child, folders) is not None or not _is_installed(other)


def _find_elsewhere(name: str) -> ModuleSpec | None:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if not isinstance(finder, _Finder))
    return next(filter(None, specs), None)


def _is_installed(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return any(
        place.startswith(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & set(Path(place).parts)
        for place in places
    )


def _view(module: ModuleType, **own: Any) -> Any:
    """`module` as one archive sees it: the same, but for the attributes in `own`."""

    class View(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            return own[name] if name in own else getattr(module, name)

        def __setattr__(self, name: str, value: Any) -> None:
            (own if name in own else vars(module))[name] = value

    return View(module.__name__)


def _calling_archive(name: str) -> ArchivedCode | None:
    """The archive for which this thread is running, if it has the module `name`."""
    code = _nearest_on_stack() or _shadowing.get()
    return code if code and code._owns(name) else None


def _nearest_on_stack() -> ArchivedCode | None:
    archives = list(_opened.values())
    if not archives:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for code in archives:
            if frame.f_code.co_filename.startswith(f"{code.folder}/"):
                return code
    return None


class _CallersModule(ModuleType):
    """What a library gets when it imports by name for archived code, as pickle and Hydra do.

    Such a library needs an entry in `sys.modules` under the plain name. This proxy forwards to the module of whichever
    archive is calling. It is made only for a name that the host cannot import, or that is shadowed.
    """

    def __getattribute__(self, attribute: str) -> Any:
        name = super().__getattribute__("__name__")
        code = _calling_archive(name)
        try:
            return getattr(code._load(name), attribute) if code else super().__getattribute__(attribute)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            raise AttributeError(error.msg) from None


class _CallersLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        if code := _calling_archive(module.__name__):
            code._load(module.__name__)
        module.__class__ = _CallersModule

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()


class _SourceLoader(SourceFileLoader):
    code: ArchivedCode

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.code._builtins
        super().exec_module(module)


class _Finder:
    """Finds the modules below an archive's package, and provides a `_CallersModule` where one is needed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_PREFIX):
            return self._archived(name, path)
        parent = name.rpartition(".")[0]
        if parent:
            for_caller = type(sys.modules.get(parent)) is _CallersModule
        else:
            code = _calling_archive(name)
            for_caller = code is not None and (name in code.shadows or _find_elsewhere(name) is None)
        return ModuleSpec(name, _CallersLoader(), is_package=True) if for_caller else None

    def _archived(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        checksum, _, inner = name.removeprefix(_PREFIX).partition(".")
        folder = _opened[checksum].folder if checksum in _opened else node_cache.cache_folder("code") / checksum
        if not folder.is_dir():
            return None
        code = _opened.get(checksum) or _open(folder)
        if not inner:
            return ModuleSpec(name, None, is_package=True)
        spec = PathFinder.find_spec(name, path if "." in inner else code.search_path())
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = loader = _SourceLoader(name, spec.loader.path)
            loader.code = code
        return spec


sys.meta_path.insert(0, _Finder())
