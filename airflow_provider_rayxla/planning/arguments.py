"""Converting and checking arguments after rendering, which turns numbers, flags and dicts into text."""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.codec import literal as literal
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.flags import SPELLINGS, read_flag

P = ParamSpec("P")
T = TypeVar("T")

ENTRYPOINT_FIELDS = ("entrypoint_num_cpus", "entrypoint_num_gpus", "entrypoint_memory", "entrypoint_resources")
Converter = Callable[Concatenate[str, Any, P], T]

_REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_DURATION = re.compile(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d(?:\.\d+)?)")


class Arguments:
    """Reads the attributes of an operator or a command's options. Errors name the argument that was read."""

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def __getitem__(self, name: str) -> Any:
        return getattr(self._holder, name)

    def has(self, name: str) -> bool:
        return not unset(self[name])

    def read(self, name: str, convert: Converter[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return convert(name, self[name], *args, **kwargs)

    def optional(self, name: str, convert: Converter[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        return convert(name, self[name], *args, **kwargs) if self.has(name) else None


def _refuse(name: str, value: Any, wanted: str) -> ConfigurationError:
    return ConfigurationError(f"{name} is {repr(value)[:200]}, but must be {wanted}.")


def unset(value: Any) -> bool:
    """Whether the value is None, or the empty text or "None" that a template renders for it."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "None"))


def as_number(name: str, value: Any, minimum: float = -math.inf) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and math.isfinite(float(value)) and float(value) >= minimum:
            return float(value)
    raise _refuse(name, value, "a number" if minimum == -math.inf else f"a number of at least {minimum:g}")


def as_int(name: str, value: Any, minimum: int = 1) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and float(int(value)) == float(value) and int(value) >= minimum:
            return int(value)
    raise _refuse(name, value, f"a whole number of at least {minimum}")


def as_bool(name: str, value: Any) -> bool:
    meaning = read_flag(str(value))
    if meaning is None:
        raise _refuse(name, value, SPELLINGS)
    return meaning


def is_duration(value: Any) -> bool:
    return isinstance(value, timedelta) or (isinstance(value, str) and bool(_DURATION.fullmatch(value.strip())))


def as_seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    with suppress(ConfigurationError):
        return as_number(name, seconds, minimum=1e-3)
    raise _refuse(name, value, "a positive timedelta or number of seconds")


def as_text(name: str, value: Any) -> str:
    if unset(value) or not isinstance(value, str | os.PathLike):
        raise _refuse(name, value, "a string that is not empty")
    return str(value)


def as_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        error = _refuse(name, value, f"one of {', '.join(choices)}")
        raise ConfigurationError(error.message + did_you_mean(str(value), choices))
    return str(value)


def as_names(name: str, value: Any) -> list[str]:
    """One string or several, as a list."""
    value = literal(value)
    names = [] if unset(value) else [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(item, str) for item in names):
        raise _refuse(name, value, "a string or a list of strings")
    return list(names)


def as_json(name: str, value: Any) -> Any:
    """Convert a value to strict JSON, or raise an error that names the part which cannot be converted."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike | date):
        return value.isoformat() if isinstance(value, date) else os.fspath(value)
    if isinstance(value, Mapping):
        if bad := [key for key in value if not isinstance(key, str)]:
            raise ConfigurationError(f"{name} has the key {bad[0]!r}, which JSON would turn into text. Use str keys.")
        return {key: as_json(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [as_json(f"{name}[{index}]", item) for index, item in enumerate(value)]
    raise _refuse(name, value, "JSON to reach the cluster. Name code by its import path, and pass data as a file")


def as_dict(name: str, value: Any) -> Json:
    value = {} if unset(value) else literal(value)
    if not isinstance(value, Mapping):
        raise _refuse(name, value, "a dict")
    return dict(as_json(name, value))


def as_uri(name: str, value: Any, key: str) -> str:
    """A URI, given as such or as the whole result of the upstream task, which holds it under `key`."""
    value = literal(value)
    if isinstance(value, Mapping):
        if unset(value.get(key)):
            raise ConfigurationError(f"{name} is a task's result without a {key}; its keys are {sorted(value)}.")
        value = value[key]
    if unset(value) or not isinstance(value, str | os.PathLike):
        raise _refuse(name, value, f"a URI, or a task's result with a {key}. Did the upstream task return one?")
    return str(value)


def as_reference(name: str, value: Any) -> str:
    """User code as `module:attribute`. A class or function is accepted if the cluster could import it by name."""
    if callable(value):
        module, attribute = getattr(value, "__module__", None), getattr(value, "__qualname__", "<instance>")
        if not module or module == "__main__" or module.startswith("unusual_prefix_") or "<" in attribute:
            raise ConfigurationError(
                f"{name} is {value!r}, which the cluster cannot import: it is defined in the DAG file, in __main__ or "
                "in a function, or is an instance. Move it to a module in working_dir and pass 'module:Name'."
            )
        value = f"{module}:{attribute}"
    if not isinstance(value, str) or not _REFERENCE.fullmatch(value):
        raise _refuse(name, value, "'module:attribute', such as 'model:MyModel'")
    return value
