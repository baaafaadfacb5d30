"""Airflow's templates give text. This converts it to what the user's parameter wants, or refuses it."""

import inspect
import os
import sys
import typing
from collections import abc
from contextlib import suppress
from enum import Enum
from typing import Any

from airflow_provider_rayxla.protocol.codec import literal
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.flags import SPELLINGS, read_flag
from airflow_provider_rayxla.usercode import hints

_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable, abc.Set)
_NONE = type(None)


def _is_list(option: Any) -> bool:
    return (typing.get_origin(option) or option) in _LISTS


def _takes_any_text(option: Any) -> bool:
    """Text may also be a path, the value of an enum, the name of a function, or itself a sequence of strings."""
    kind = typing.get_origin(option) or option
    if _is_list(option):
        return inspect.isabstract(kind) and typing.get_args(option) in ((), (str,), (Any,))
    return kind in (Any, abc.Callable, type) or hints.is_a(option, (str, os.PathLike, Enum))


def _number(text: str, options: list[Any]) -> int | float | None:
    if int in options:
        with suppress(ValueError):
            return int(text)
    with suppress(ValueError):
        number = float(text)
        if float in options:
            return number
        # Such as "1e3" or "64.0". A longer one may have lost digits on its way through a float.
        if int in options and number.is_integer() and abs(number) < 2**53:
            return int(number)
    return None


def _wanted(options: list[Any]) -> list[str]:
    """In words, the options that text can be converted to."""
    kinds = {
        SPELLINGS: bool in options,
        "a number": float in options,
        "a whole number": int in options and float not in options,
        "a list, such as [1, 2]": any(map(_is_list, options)),
        "a dict": any(map(hints.is_dict, options)),
    }
    return [words for words, present in kinds.items() if present]


def _from_text(text: str, options: list[Any], where: str) -> Any:
    choices = [one for option in options if typing.get_origin(option) is typing.Literal for one in option.__args__]
    if matches := [choice for choice in choices if str(choice) == text]:
        return text if text in matches else matches[0]
    if _NONE in options and text.strip() == "None":
        return None
    is_free, flag = any(map(_takes_any_text, options)), read_flag(text)
    if str not in options and (number := _number(text, options)) is not None:
        return number
    if bool in options and flag is not None:
        return flag
    if str not in options:
        parsed = literal(f"[{text.strip()[1:-1]}]" if text.strip()[:1] + text.strip()[-1:] == "()" else text)
        if _items_hint(parsed, options) is not None:
            return _converted(parsed, options, where)
    wanted = _wanted(options)
    if is_free or not wanted:
        return text
    if _NONE in options and text.strip().lower() in ("", "none", "null"):
        return None
    wanted += [repr(choice) for choice in choices]
    raise ConfigurationError(
        f"{where} is {text[:200]!r}, but must be {', or '.join(wanted)}. "
        "If the parameter takes text too, add str to its annotation."
    )


def _items_hint(value: Any, options: list[Any]) -> Any:
    """The option that describes a list or a dict, if there is one."""
    if type(value) not in (list, dict):
        return None
    return next(filter(_is_list if isinstance(value, list) else hints.is_dict, options), None)


def _converted(value: Any, options: list[Any], where: str) -> Any:
    if isinstance(value, str):
        return _from_text(value, options, where)
    container = _items_hint(value, options)
    if container is None or (isinstance(value, dict) and "class_path" in value):
        return value
    inner = [one for one in typing.get_args(container) if one is not ...] or [Any]
    if isinstance(value, dict):
        fields = container.__annotations__ if typing.is_typeddict(container) else {}
        return {
            key: _converted(item, hints.members(fields.get(key, inner[-1])), f"{where}[{key!r}]")
            for key, item in value.items()
        }
    # A tuple may have a hint for each place.
    last = len(inner) - 1
    return [_converted(item, hints.members(inner[min(at, last)]), f"{where}[{at}]") for at, item in enumerate(value)]


def _hint_from(default: Any) -> Any:
    """The type that a default implies where there is no annotation. An int, as in `dropout=0`, allows floats too."""
    if type(default) in (list, tuple) and len(kinds := set(map(_hint_from, default))) == 1 and kinds != {Any}:
        return list[kinds.pop()]  # type: ignore[misc]
    kinds_by_type: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}
    return kinds_by_type.get(type(default), Any)


def _is_installed(function: Any) -> bool:
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None) or ""
    return "/site-packages/" in file or "/dist-packages/" in file


def _for_parameter(value: Any, parameter: inspect.Parameter | None, function: Any, where: str) -> Any:
    optional = [_NONE] if parameter and parameter.default is None else []
    if parameter and parameter.annotation is not parameter.empty:
        return _converted(value, [*hints.members(parameter.annotation), *optional], where)
    options = [*hints.members(_hint_from(parameter.default) if parameter else Any), *optional]
    if _is_installed(function):
        # Nobody can add an annotation to a library, whose parameter may well take "auto" beside its default of 1.
        with suppress(ConfigurationError):
            return _converted(value, options, where)
        return value
    if Any in options and isinstance(value, str) and value.strip().lower() in ("false", "no", "off"):
        raise ConfigurationError(
            f"{where} is the text {value!r}, which Python takes for true, and nothing says whether a flag is meant. "
            "Give the parameter the annotation bool, or str if it is text."
        )
    return _converted(value, options, where)


def converted(function: Any, given: abc.Mapping[str, Any], argument: str) -> dict[str, Any]:
    """`given`, with text as the annotations or the defaults of `function` want it, within lists and dicts too."""
    parameters = hints.parameters_of(function) if given else {}
    return {
        name: _for_parameter(value, parameters.get(name), function, f"{argument}[{name!r}]")
        for name, value in given.items()
    }


def _leniently(value: Any, parameter: inspect.Parameter) -> Any:
    hint = parameter.annotation
    if hint is parameter.empty:
        hint = type(parameter.default)
    names = (hint.__name__ if isinstance(hint, type) else str(hint)).replace("typing.", "")
    kinds = set(names.translate(str.maketrans("[],|", "    ")).split()) - {"Optional", "Union"}
    if not isinstance(value, str) or not kinds & {"int", "float", "bool"} or "str" in kinds:
        return value
    if value == "None" and kinds & {"None", "NoneType"}:
        return None
    if "bool" in kinds and value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float) if "int" in kinds else (float,):
        with suppress(ValueError):
            return kind(value)
    return value


def converted_leniently(function: Any, given: abc.Mapping[str, Any]) -> dict[str, Any]:
    """Convert as releases before 0.3 did, so that a model they trained is loaded with the values that it had."""
    try:
        known = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return dict(given)
    return {name: _leniently(value, known[name]) if name in known else value for name, value in given.items()}
