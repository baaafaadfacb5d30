"""Checking that a fitted state only extends an earlier one.

A warm start relies on this: if a word of a vocabulary moved to another index, its embedding would be another word's.
"""

from dataclasses import dataclass, field
from typing import Any

from airflow_provider_rayxla.store.datasets.estimators import is_estimator


@dataclass
class Growth:
    """The differences between two states, each described for a message.

    `grown` has the lists and dicts that got more entries. `changed` has statistics, such as a mean or a size, which may
    follow the data. `moved` has entries that were removed or replaced, which an extension must not do.
    """

    grown: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)

    def add(self, old: Any, new: Any, where: str, *, is_entry: bool = False) -> None:
        """Compare two values at the place `where`. With `is_entry`, a number is an id and not a statistic."""
        old, new = _plain(old), _plain(new)
        if isinstance(old, dict) and isinstance(new, dict):
            self._add_dicts(old, new, where)
        elif isinstance(old, list) and isinstance(new, list):
            self._add_lists(old, new, where)
        elif repr(old) != repr(new):  # NaN is not equal to itself.
            is_statistic = not is_entry and isinstance(old, int | float) and isinstance(new, int | float)
            (self.changed if is_statistic else self.moved).append(f"{where} was {_shown(old)} and is {_shown(new)}")

    def _add_dicts(self, old: dict[Any, Any], new: dict[Any, Any], where: str) -> None:
        maps_to_ids = len(new) > 1 and all(type(_plain(value)) is int for value in new.values())
        for key, value in old.items():
            if key in new:
                self.add(value, new[key], f"{where}[{key!r}]", is_entry=maps_to_ids)
            else:
                self.moved.append(f"{where}[{key!r}] is gone")
        if len(new) > len(old):
            self.grown.append(f"{where} from {len(old)} to {len(new)}")

    def _add_lists(self, old: list[Any], new: list[Any], where: str) -> None:
        # A float in a list is usually a statistic. It counts as an entry only if the new list still has that value.
        fractions = {value for value in new if isinstance(value, float)}
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            self.add(before, after, f"{where}[{index}]", is_entry=not isinstance(before, float) or before in fractions)
        if len(new) != len(old):
            (self.grown if len(new) > len(old) else self.moved).append(f"{where} from {len(old)} to {len(new)}")


def _plain(value: Any) -> Any:
    if is_estimator(value):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _shown(value: Any) -> str:
    return repr(value)[:40]


def compare(old: Any, new: Any) -> Growth:
    found = Growth()
    found.add(old, new, "state")
    return found
