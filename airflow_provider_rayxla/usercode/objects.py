"""Building the user's objects from JSON. An argument may itself be an object, written as in LightningCLI.

jsonargparse would do this, but a cluster need not have it.
"""

import difflib
import inspect
import random
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, literal
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.usercode import building, hints, text_values
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

_ENTRY_KEYS = {"class_path", "init_args", "dict_kwargs"}
_LIGHTNING_KINDS = {"Logger": "loggers", "Profiler": "profilers", "IO": "plugins", "Precision": "plugins"}
_AS_DICT = "If the parameter is meant to get the dict itself, annotate it as dict."


class Factory(dict[str, Any]):
    """An entry that still lacks arguments, as an optimizer lacks its parameters. Calling it supplies them.

    It also stays the entry itself, for a model that passes it to Lightning's `instantiate_class`.
    """

    function: Callable[..., Any]
    keywords: Json

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **{**self.keywords, **kwargs})


def _options(hint: Any) -> list[Any]:
    """The types that a hint allows, apart from None. The list is empty if it allows anything."""
    members = hints.members(hint)
    return [] if Any in members else [member for member in members if member is not type(None)]


def _is_callable(option: Any) -> bool:
    return (typing.get_origin(option) or option) in (Callable, type)


def _inner(options: list[Any], *, of_mapping: bool) -> tuple[Any, ...]:
    found = (typing.get_args(one) for one in options if hints.is_dict(one) == of_mapping and not _is_callable(one))
    return next(filter(None, found), (Any,))


def _lacks_arguments(function: Any, keywords: Json) -> bool:
    try:
        inspect.signature(function).bind(**keywords)
    except TypeError:
        return True
    except ValueError:
        return not isinstance(function, type)
    return False


def _makes(option: Any, function: Any) -> bool:
    """Whether the hint is `type[X]` or `Callable[..., X]`, and `function` is such an X's class."""
    made = (typing.get_args(option) or [object if option is type else None])[-1]
    return isinstance(function, type) and any(
        hints.is_a(function, one) for one in _options(made) or [made] if isinstance(one, type)
    )


def _refuse_misspelt_entry(value: Json, where: str) -> None:
    """Refuse a dict that has no `class_path` but was evidently meant to have one."""
    texts = {str(key).lower(): key for key, item in value.items() if isinstance(item, str)}
    near = difflib.get_close_matches("class_path", texts, n=1, cutoff=0.85)
    if near or "init_args" in value:
        key = texts[near[0]] if near else "init_args"
        raise ConfigurationError(f"{where} has the key {key!r}, but no 'class_path'. {_AS_DICT}")


class _Builder:
    """`untyped` collects the places where an object was built although no annotation asked for one."""

    def __init__(self, code: ArchivedCode | None, lenient: bool) -> None:
        self.code, self.lenient = code, lenient
        self.untyped: list[str] = []

    def keywords(self, function: Any, given: Mapping[str, Any], where: str) -> Json:
        if self.lenient:
            given = text_values.converted_leniently(function, given)
        else:
            given = text_values.converted(function, given, where)
        annotations = {name: one.annotation for name, one in hints.parameters_of(function).items()} if given else {}
        return {
            name: self._convert(value, annotations.get(name, Any), f"{where}[{name!r}]")
            for name, value in given.items()
        }

    def _convert(self, value: Any, hint: Any, where: str) -> Any:
        if not isinstance(value, str | list | dict):
            return value
        options = _options(hint)
        if isinstance(value, str):
            names_code = options and all(map(_is_callable, options)) and {".", ":"} & set(value)
            return building.resolve(value, where, self.code) if names_code else value
        if options and all(one in (dict, list, Mapping, str) for one in options):
            return value
        if isinstance(value, list):
            inner = _inner(options, of_mapping=False)[0]
            return [self._convert(item, inner, f"{where}[{at}]") for at, item in enumerate(value)]
        wants_dict = bool(options) and all(hints.is_a(one, (Mapping, str)) for one in options)
        if "class_path" in value:
            return value if wants_dict else self._entry(value, options, where)
        if not wants_dict and not self.lenient:
            _refuse_misspelt_entry(value, where)
        key, *_, item = _inner(options, of_mapping=True) * 2
        # JSON has only text for keys.
        return {
            int(k) if key is int and str(k).lstrip("-").isdigit() else k: self._convert(v, item, f"{where}[{k!r}]")
            for k, v in value.items()
        }

    def _class_of(self, path: str, where: str) -> Any:
        if not {".", ":"} & set(path):
            kind = next((kind for ending, kind in _LIGHTNING_KINDS.items() if path.endswith(ending)), "callbacks")
            path = f"lightning.pytorch.{kind}.{path}"
        return building.resolve(path, f"{where}['class_path']", self.code)

    def _entry(self, entry: Json, options: list[Any], where: str) -> Any:
        path, odd = str(entry["class_path"]), set(entry) - _ENTRY_KEYS
        if self.lenient and not options and (odd or not {".", ":"} & set(path)):
            return entry
        advice = "" if options else f" {_AS_DICT}"
        if odd:
            raise ConfigurationError(
                f"{where}, the entry for {path}, has the key {min(odd)!r}.{did_you_mean(min(odd), _ENTRY_KEYS)} "
                f"Put its arguments under 'init_args'.{advice}"
            )
        if not options:
            self.untyped.append(where)
        try:
            function = self._class_of(path, where)
        except ConfigurationError as error:
            raise ConfigurationError(error.message + advice) from None
        given: Json = {}
        for key in ("init_args", "dict_kwargs"):
            if not isinstance(part := literal(entry.get(key) or {}), dict):
                raise ConfigurationError(f"{where}[{key!r}] is {part!r}, but must be a dict of keywords for {path}.")
            given |= self.keywords(function, part, f"{where}[{key!r}]")
        callables = list(filter(_is_callable, options))
        is_factory = any(_makes(one, function) for one in callables) or (
            bool(callables or not options) and _lacks_arguments(function, given)
        )
        building.check_call(function, given, f"{where}['init_args']", complete=not is_factory)
        if is_factory:
            factory = Factory(entry)
            factory.function, factory.keywords = function, given
            return factory
        try:
            return function(**given)
        except Exception as error:
            raise building.as_typed(error, f" while building {path} for {where}") from error


def keywords_for(
    function: Any,
    given: Mapping[str, Any],
    code: ArchivedCode | None = None,
    argument: str = "trainer_kwargs",
    lenient: bool = False,
) -> Json:
    """`given`, with text converted and each `class_path` entry built, unless `function` takes a dict there."""
    return _Builder(code, lenient).keywords(function, given, argument)


def _save_rng_state() -> Callable[[], object]:
    """Return a function that restores the current RNG state, so that a second try draws the same weights."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    setters = [partial(random.setstate, random.getstate())]
    if numpy:
        setters.append(partial(numpy.random.set_state, numpy.random.get_state()))
    if torch:
        setters.append(partial(torch.set_rng_state, torch.get_rng_state()))
    return lambda: [setter() for setter in setters]


def build(
    reference: str,
    given: Json,
    argument: str,
    code: ArchivedCode | None = None,
    ready: Json | None = None,
    *,
    lenient: bool = False,
) -> Any:
    """Call the class or function `reference` with `given`, which are the task's `<argument>_kwargs`, and `ready`.

    `lenient` is for a checkpoint of a release before 0.3. When building failed, those releases tried again with the
    `class_path` entries as plain dicts, so the model may have been trained that way.
    """
    function, builder = building.resolve(reference, argument, code), _Builder(code, lenient)
    where, ready = f"{argument}_kwargs", ready or {}
    building.check_call(function, [*given, *ready], where)
    if lenient:
        restore_rng_state = _save_rng_state()
        try:
            return function(**builder.keywords(function, given, where) | ready)
        except Exception:
            if builder.untyped:
                restore_rng_state()
                with suppress(Exception):
                    return function(**text_values.converted_leniently(function, given) | ready)
            raise
    keywords = builder.keywords(function, given, where)
    try:
        return function(**keywords | ready)
    except Exception as error:
        if not builder.untyped:
            raise
        typed = building.as_typed(error, f" while building {reference}")
        message = f"{typed.message}\n{builder.untyped[0]} was built from its class_path. {_AS_DICT}"
        raise type(typed)(message, traceback=typed.traceback) from error
