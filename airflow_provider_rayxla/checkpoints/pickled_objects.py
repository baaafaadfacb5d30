"""The objects in a checkpoint that are neither tensors nor plain values, such as a library's scaler or a config.

The file must open anywhere without running code. So each object's place holds a plain form of it, and its pickle is
kept apart, under `KEY`. A reader that runs the checkpoint's own code anyway puts the objects back.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

if TYPE_CHECKING:
    from torch import Tensor

KEY = "rayxla_objects"
# The keys and indexes that lead from the top of a checkpoint to a value.
Place = tuple[Any, ...]


@dataclass(frozen=True)
class Pickled:
    """An object in a snapshot. `data` has its pickle as bytes. Without a `needed` object, no run can be resumed."""

    data: Tensor
    plain: Any
    needed: bool


def set_apart(value: Any, found: list[Json], place: Place = ()) -> Any:
    """A snapshot with the plain form in place of each object. An entry for each object is added to `found`."""
    if isinstance(value, Pickled):
        found.append({"place": place, "data": value.data, "needed": value.needed})
        return value.plain
    if type(value) in (list, tuple):
        return type(value)(set_apart(item, found, (*place, index)) for index, item in enumerate(value))
    if isinstance(value, dict):
        for key in value:
            value[key] = set_apart(value[key], found, (*place, key))
    return value


def put_back(content: Json, entries: list[Json], build: Callable[[Tensor], Any]) -> None:
    for entry in entries:
        try:
            built = build(entry["data"])
        except Exception:
            # A hyperparameter's class may have moved since. The model is not built from the checkpoint's copy of it.
            if entry["needed"]:
                raise
        else:
            _with(content, entry["place"], built)


def _with(container: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    changed = list(container) if isinstance(container, tuple) else container
    changed[place[0]] = _with(container[place[0]], place[1:], value)
    return tuple(changed) if isinstance(container, tuple) else changed


def needed_places(content: Json) -> list[Place]:
    """Where a checkpoint that was read without its objects lacks one that no plain form can replace."""
    return [entry["place"] for entry in content.get(KEY, ()) if entry["needed"]]


def unpickle(data: Tensor, code: ArchivedCode | None = None) -> Any:
    """Build an object. This runs code. The user's classes come from `code`, or else from this process's own path."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(code.import_module(module).__name__ if code else module, name)

    return Unpickler(io.BytesIO(data.numpy().tobytes())).load()


class Deferred:
    """Whoever unpickles this gets the object. So a file can be written with it, without building it first."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def __reduce__(self) -> Any:
        return pickle.loads, (self.data.numpy().tobytes(),)
