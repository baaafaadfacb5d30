"""Finding and calling the user's code, with errors that say what to change."""

import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.errors import (
    USE_A_PREDICTOR,
    ConfigurationError,
    RayXLAError,
    UserCodeError,
    did_you_mean,
)
from airflow_provider_rayxla.store import disks
from airflow_provider_rayxla.usercode import text_values
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

_OWN_FOLDER = str(Path(__file__).parent.parent)
_FRAMEWORKS = tuple(f"/site-packages/{name}/" for name in ("lightning", "lightning_utilities", "ray", "torch"))

# The folder into which working_dir was unpacked. It is cut from tracebacks, where it would hide the file's own name.
_UNPACKED = re.compile(r'File "[^"\n]*/(_ray_pkg_\w+|workspaces/[0-9a-f]+)/')


def is_users(filename: str) -> bool:
    """Whether a stack frame is of interest to the user: not ours, not Python's and not a framework's."""
    if filename.startswith((_OWN_FOLDER, "<frozen")) or any(part in filename for part in _FRAMEWORKS):
        return False
    return "/site-packages/" in filename or not filename.startswith(str(Path(traceback.__file__).parent))


def as_typed(error: BaseException, where: str = "", rank: int | None = None) -> RayXLAError:
    """Convert any exception to a RayXLAError. Its traceback starts at the user's first frame, if there is one."""
    if isinstance(error, RayXLAError):
        error.rank = rank if error.rank is None else error.rank
        return error
    if disks.is_full_disk(error):
        return as_typed(disks.full_disk(error), rank=rank)
    summary = traceback.TracebackException.from_exception(error)
    first = next((index for index, frame in enumerate(summary.stack) if is_users(frame.filename)), 0)
    summary.stack[:] = summary.stack[first:]
    lines = list(summary.format())
    text = "".join(lines[: len(lines) - len(list(summary.format_exception_only()))]).rstrip()
    text = _UNPACKED.sub('File "', text)
    message = f"{type(error).__name__}{where}: {str(error)[:20_000]}"
    if isinstance(error, ModuleNotFoundError):
        advice = "Put it in working_dir, install it on the cluster, or name it in runtime_env['pip']."
        return ConfigurationError(f"{message}. {advice}", rank=rank, traceback=text)
    final = isinstance(error, SyntaxError | ImportError) or type(error).__name__ == "MisconfigurationException"
    return (ConfigurationError if final else UserCodeError)(message, rank=rank, traceback=text)


@contextmanager
def giving_columns(*, of_script: bool) -> Iterator[None]:
    """Explain why a script's model fails on a batch of columns: it is used to the batches of the script's loaders."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        if not of_script:
            raise
        typed = as_typed(error)
        raise ConfigurationError(f"{typed.message}. {USE_A_PREDICTOR}", traceback=typed.traceback) from error


def import_user_module(name: str, argument: str, code: ArchivedCode | None = None) -> Any:
    """Import a module from `code` if that is given, or else from this process's own path."""
    try:
        return code.import_module(name) if code else import_module(name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise no_such_module(error.name, argument, code) from None


def no_such_module(name: str, argument: str, code: ArchivedCode | None = None) -> ConfigurationError:
    parent, _, last = name.rpartition(".")
    if parent:
        path = getattr(code.import_module(parent) if code else sys.modules.get(parent), "__path__", [])
    else:
        path = [*(code.search_path() if code else ()), *sys.path]
    near = did_you_mean(last, {module.name for module in pkgutil.iter_modules(path)})
    return ConfigurationError(
        f"{argument} needs the module {name!r}, which is neither in working_dir nor installed on the cluster.{near}"
    )


def import_all(modules: Iterable[str], code: ArchivedCode | None = None) -> None:
    for module in modules:
        import_user_module(module, "imports", code)


def resolve(reference: str, argument: str, code: ArchivedCode | None = None) -> Any:
    """The object named by `module:attribute`, or by LightningCLI's `module.attribute`."""
    module, _, path = reference.partition(":") if ":" in reference else reference.rpartition(".")
    value = import_user_module(module, f"{argument}={reference!r}", code)
    for name in path.split("."):
        if not hasattr(value, name):
            near = did_you_mean(name, (other for other in dir(value) if not other.startswith("_")))
            raise ConfigurationError(f"{argument} is {reference!r}, but there is no {name!r} in it.{near}")
        value = getattr(value, name)
    if not callable(value):
        raise ConfigurationError(f"{argument} is {reference!r}, a {type(value).__name__}, not a class or a function.")
    return value


def check_call(
    function: Callable[..., Any], names: Iterable[str], argument: str, positional: int = 0, *, complete: bool = True
) -> None:
    """Refuse, unless `function` takes these keywords after `positional` arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    known, given = signature.parameters, dict.fromkeys(names)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for key in given:
            if key not in known:
                raise ConfigurationError(f"{name} takes no keyword {key!r} ({argument}).{did_you_mean(key, known)}")
    try:
        (signature.bind if complete else signature.bind_partial)(*[None] * positional, **given)
    except TypeError as error:
        raise ConfigurationError(f"{name} cannot be called with {argument}: {error}.") from None


def keywords_for(
    function: Callable[..., Any],
    given: Mapping[str, Any],
    argument: str,
    positional: int = 0,
    *,
    ready: Mapping[str, Any] | None = None,
    lenient: bool = False,
) -> Any:
    """The keywords for `function`: `given`, converted from text where needed, and `ready` as it is. Refuses others."""
    check_call(function, [*given, *(ready or {})], argument, positional)
    if lenient:
        return {**text_values.converted_leniently(function, given), **(ready or {})}
    return {**text_values.converted(function, given, argument), **(ready or {})}
