"""Messages as JSON and back."""

import ast
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Json = dict[str, Any]
T = TypeVar("T")


def to_json(message: Any) -> Json:
    """As `dataclasses.asdict`, which is several times slower because it deep-copies every number and string."""
    return {name: _plain(getattr(message, name)) for name in _field_names(type(message))}  # type: ignore[arg-type]


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in (str, int, float):
        return value
    if kind in (list, tuple):
        return kind(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return to_json(value) if is_dataclass(kind) else value


def from_json(kind: type[T], data: Json) -> T:
    """Build the dataclass `kind`. Unknown fields are ignored, so that a release can read what a later one wrote."""
    return _decoder(kind)(data)  # type: ignore[no-any-return, arg-type]


@cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        known = {field.name: _decoder(hints[field.name]) for field in fields(hint)}
        return lambda data: hint(**{name: known[name](value) for name, value in data.items() if name in known})
    origin, inner = get_origin(hint), [_decoder(argument) for argument in get_args(hint)]
    if origin is UnionType:
        return lambda data: None if data is None else inner[0](data)
    if origin is list:
        return lambda data: [inner[0](item) for item in data]
    if origin is dict:
        return lambda data: {key: inner[1](item) for key, item in data.items()}
    return lambda data: data


def literal(value: Any) -> Any:
    """Parse a dict or list that a template rendered as text. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(value.strip())
    return value


def map_strings(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            map_strings(key, change) if keys else key: map_strings(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(item, change, keys=keys) for item in value]
    return value


def storable(value: Any) -> Any:
    """Escape NUL characters and lone surrogates in a JSON value, because Postgres refuses them."""
    return map_strings(
        value, lambda text: text.encode(errors="backslashreplace").decode().replace("\0", "\\x00"), keys=True
    )


def digest(value: object) -> str:
    """A hash of a JSON value. The order of a dict's keys does not affect it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]
