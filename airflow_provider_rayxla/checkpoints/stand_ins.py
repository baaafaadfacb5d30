"""Inert objects that replace the classes and functions that a checkpoint names, so that reading it runs no code."""

from __future__ import annotations

from typing import Any

import numpy as np


class StandIn(dict[Any, Any]):
    """Ignores arguments and attributes. It keeps the items of a dict's subclass, or with `is_list`, of a list's."""

    is_list = False
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any) -> Any:
        return [] if cls.is_list else super().__new__(cls)

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def for_class(name: str) -> type[StandIn]:
    return type(name, (StandIn,), {})


def _attribute(owner: Any, name: str) -> type[StandIn]:
    """Nested classes, methods and members of enums are pickled as calls of `getattr`."""
    return owner if isinstance(owner, type) and issubclass(owner, StandIn) else StandIn


# Schedulers and callbacks keep NumPy numbers in their state, so those must load. NumPy's own unpickling functions trust
# the file about which bytes are pointers to objects. These replacements build only numbers and text.
class _DType:
    def __init__(self, code: str, *flags: Any) -> None:
        self.dtype = np.dtype(str(code))

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, _DType | np.dtype) and np.dtype(dtype).kind in "biufcSU"


def _scalar(dtype: Any, data: Any) -> Any:
    return np.ndarray((), np.dtype(dtype), bytes(data))[()] if _is_plain(dtype) else StandIn()


class _Array(np.ndarray[Any, Any]):
    def __new__(cls, *args: Any) -> _Array:
        return super().__new__(cls, 0)

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, data = state
        if _is_plain(dtype):
            super().__setstate__((version, shape, np.dtype(dtype), fortran, data))


PLAIN_DATA: dict[str, Any] = {
    f"{__name__}.StandIn": StandIn,
    "builtins.bytes": bytes,
    "builtins.getattr": _attribute,
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
}
