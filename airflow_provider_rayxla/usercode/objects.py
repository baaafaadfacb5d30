"""Building the user's objects from JSON. An argument may itself be an object, written as in LightningCLI.

jsonargparse would do this, but a cluster need not have it.
"""

import inspect
import logging
import random
import sys
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

_ENTRY_KEYS = {"class_path", "init_args", "dict_kwargs"}
_LIGHTNING_KINDS = {"Logger": "loggers", "Profiler": "profilers", "IO": "plugins", "Precision": "plugins"}


class Factory(dict[str, Any]):
    """An entry that still lacks arguments, as an optimizer lacks its parameters. Calling it supplies them.

    It also stays the entry itself, for a model that passes it to Lightning's `instantiate_class`.
    """

    function: Callable[..., Any]
    keywords: Json

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **{**self.keywords, **kwargs})


def _hints_of(function: Any) -> dict[str, Any]:
    with suppress(Exception):
        return typing.get_type_hints(function.__init__ if inspect.isclass(function) else function)
    with suppress(TypeError, ValueError):
        return {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
    return {}


def _options(hint: Any) -> list[Any]:
    """The members of a union but None, and nothing for a hint that says nothing."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
    if any(member in (Any, object, inspect.Parameter.empty) or isinstance(member, str) for member in members):
        return []
    return [member for member in members if member is not type(None)]


def _is(option: Any, kinds: Any) -> bool:
    kind = typing.get_origin(option) or option
    return isinstance(kind, type) and issubclass(kind, kinds)


def _is_callable(option: Any) -> bool:
    return (typing.get_origin(option) or option) in (Callable, type)


def _inner(options: list[Any], *, of_mapping: bool) -> tuple[Any, ...]:
    found = (typing.get_args(one) for one in options if _is(one, Mapping) == of_mapping and not _is_callable(one))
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
        _is(function, one) for one in _options(made) or [made] if isinstance(one, type)
    )


class _Builder:
    def __init__(self, code: ArchivedCode | None) -> None:
        self.code = code
        self.guessed = False

    def keywords(self, function: Any, given: Mapping[str, Any]) -> Json:
        hints = _hints_of(function) if given else {}
        return {name: self._convert(value, hints.get(name, Any)) for name, value in given.items()}

    def _convert(self, value: Any, hint: Any) -> Any:
        options = _options(hint)
        if isinstance(value, str) and options and all(map(_is_callable, options)) and {".", ":"} & set(value):
            return building.resolve(value, "an argument", self.code)
        if options and all(one in (dict, list, Mapping, str) for one in options):
            return value
        if isinstance(value, list):
            return [self._convert(item, _inner(options, of_mapping=False)[0]) for item in value]
        if not isinstance(value, dict):
            return value
        if "class_path" in value:
            return (
                value if options and all(_is(one, (Mapping, str)) for one in options) else self._entry(value, options)
            )
        key, *_, item = _inner(options, of_mapping=True) * 2
        # JSON has only text for keys.
        return {
            int(k) if key is int and k.lstrip("-").isdigit() else k: self._convert(v, item) for k, v in value.items()
        }

    def _entry(self, entry: Json, options: list[Any]) -> Any:
        path = str(entry["class_path"])
        if not options and (set(entry) - _ENTRY_KEYS or not {".", ":"} & set(path)):
            # Nothing says that an object is wanted, and this is in a format of the user's own.
            return entry
        if odd := set(entry) - _ENTRY_KEYS:
            raise ConfigurationError(
                f"The entry for {path} has the key {min(odd)!r}. Put its arguments under 'init_args'."
            )
        if not {".", ":"} & set(path):
            kind = next((kind for ending, kind in _LIGHTNING_KINDS.items() if path.endswith(ending)), "callbacks")
            path = f"lightning.pytorch.{kind}.{path}"
        self.guessed |= not options
        function = building.resolve(path, "class_path", self.code)
        given = self.keywords(function, {**(entry.get("init_args") or {}), **(entry.get("dict_kwargs") or {})})
        callables = list(filter(_is_callable, options))
        if any(_makes(one, function) for one in callables) or (
            (callables or not options) and _lacks_arguments(function, given)
        ):
            factory = Factory(entry)
            factory.function = function
            factory.keywords = building.keywords_for(function, given, "init_args", complete=False)
            return factory
        return function(**building.keywords_for(function, given, "init_args"))


def keywords_for(function: Any, given: Mapping[str, Any], code: ArchivedCode | None = None) -> Json:
    """`given`, with each `class_path` entry built, unless `function` says that it takes a dict there."""
    return _Builder(code).keywords(function, given)


def _generators_now() -> Callable[[], object]:
    """A function that winds the global generators back to here, so that a second try draws the same weights."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    setters = [partial(random.setstate, random.getstate())]
    setters += [partial(numpy.random.set_state, numpy.random.get_state())] if numpy else []
    setters += [partial(torch.set_rng_state, torch.get_rng_state())] if torch else []
    return lambda: [setter() for setter in setters]


def build(
    reference: str, given: Json, argument: str, code: ArchivedCode | None = None, ready: Json | None = None
) -> Any:
    """Call what the argument `argument` names, with `<argument>_kwargs` and the values that are `ready`."""
    function, builder = building.resolve(reference, argument, code), _Builder(code)

    def call(keywords: Json) -> Any:
        return function(**building.keywords_for(function, {**keywords, **(ready or {})}, f"{argument}_kwargs"))

    rewind = _generators_now()
    try:
        return call(builder.keywords(function, given))
    except Exception as error:
        # Without a type hint, it may be one that builds the entries itself.
        if builder.guessed:
            rewind()
            with suppress(Exception):
                built = call(given)
                logging.getLogger(__name__).warning(
                    "%s got its class_path entries as dicts, since building them failed: %s", reference, error
                )
                return built
        raise
