"""The form in which `collate` gets a column of numbers or flags that has nulls, which NumPy's integers cannot hold.

It is chosen once for a whole dataset, and a model keeps the forms of its training, so that no batch differs.
"""

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.protocol.statistics import Statistics

# Floats, with NaN for a null. A whole number that a float would round is refused.
FLOAT = "float"
# Python's own numbers or flags in an array of objects, with None for a null.
EXACT = "exact"
# Floats, even where they round. Models of releases before 0.3 were trained on these.
ROUNDED = "rounded"
EXACT_IN_FLOAT = 2**53

_LIST = r"(?:fixed_size_|large_)?list<\w+: "
_WHOLE_OR_FLAGS = re.compile(rf"(?:{_LIST})*(u?int|bool)")


def _statistics_of(name: str, statistics: Mapping[str, Statistics]) -> list[Statistics]:
    """A short vector has statistics for each of its places."""
    found = [statistics[name]] if name in statistics else []
    while (place := f"{name}[{len(found)}]") in statistics:
        found.append(statistics[place])
    return found


def choose(columns: Mapping[str, Mapping[str, Any]], statistics: Mapping[str, Statistics] | None) -> dict[str, str]:
    """The form of each of a manifest's columns that needs one."""
    forms = {}
    for name, facts in columns.items():
        if not facts["nulls"]:
            continue
        own, match = _statistics_of(name, statistics or {}), _WHOLE_OR_FLAGS.match(facts["type"])
        # Statistics are floats, in which 2**53 + 1 is 2**53.
        is_long = bool(match) and any(abs(end or 0) >= EXACT_IN_FLOAT for one in own for end in (one.low, one.high))
        if facts["tensor"]:
            forms[name] = EXACT if is_long else FLOAT
        elif match and any(one.null_items for one in own):
            forms[name] = EXACT if is_long or match[1] == "bool" else FLOAT
    return forms
