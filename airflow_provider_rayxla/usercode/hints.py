"""What the annotations of the user's function or class say about its parameters."""

import builtins
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


class _Unknown(type):
    """Stands for a name that cannot be looked up, such as one that is imported only under `TYPE_CHECKING`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


_UNKNOWN = _Unknown("Unknown", (), {})


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, getattr(typing, name, _UNKNOWN))


def _evaluated(annotation: Any, owner: Any) -> Any:
    """Evaluate one annotation. `typing.get_type_hints` fails for a whole function if a single name is unknown."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    names = _Names(getattr(inspect.unwrap(owner), "__globals__", None) or getattr(module, "__dict__", {}))
    try:
        while isinstance(annotation, str):
            annotation = eval(annotation, {}, names)
    except Exception:
        return Any
    # Quoted names within an annotation, as in `Optional["bool"]`.
    with suppress(Exception):
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), dict(names))["it"]
    return annotation


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """The named parameters, with evaluated annotations. A class that takes `**kwargs` has those of its bases too."""
    owners = [(function, function)]
    if inspect.isclass(function):
        constructors = [vars(base)["__init__"] for base in function.__mro__[:-1] if "__init__" in vars(base)]
        owners = [(function, function.__init__), *((one, one) for one in constructors)]
    found: dict[str, inspect.Parameter] = {}
    for called, owner in owners:
        try:
            own = inspect.signature(called).parameters.values()
        except (TypeError, ValueError):
            break
        for one in own:
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) and one.name not in found:
                annotation = one.empty if one.annotation is one.empty else _evaluated(one.annotation, owner)
                found[one.name] = one.replace(annotation=annotation)
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            break
    return found


def members(hint: Any) -> list[Any]:
    """The members of a union, or else the hint itself. A missing or unknown annotation becomes `Any`."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(hint) for member in members(part)]
    if origin is typing.Annotated:
        return members(typing.get_args(hint)[0])
    if isinstance(hint, typing.NewType):
        return members(hint.__supertype__)
    if hint in (object, inspect.Parameter.empty, _UNKNOWN) or isinstance(hint, str | typing.ForwardRef):
        return [Any]
    return [type(None) if hint is None else hint]


def is_a(hint: Any, kinds: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, kinds)


def is_dict(hint: Any) -> bool:
    return is_a(hint, Mapping)
