"""How `collate` receives a numeric or boolean column with nulls, which NumPy's integer types cannot hold.

The form is chosen once for a whole dataset, and a model keeps the forms that it was trained with. A column therefore
has the same type in every batch.
"""

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.protocol.statistics import Statistics

# Floats, with NaN for a null. An integer that a float cannot hold exactly is refused.
FLOAT = "float"
# An array of Python numbers or booleans, with None for a null.
EXACT = "exact"
# Floats, even if that rounds large integers. Models of releases before 0.3 were trained on this form.
ROUNDED = "rounded"
EXACT_IN_FLOAT = 2**53

_LIST = r"(?:fixed_size_|large_)?list<\w+: "
_INTEGERS_OR_BOOLEANS = re.compile(rf"(?:{_LIST})*(u?int|bool)")


def _statistics_of(name: str, statistics: Mapping[str, Statistics]) -> list[Statistics]:
    """The statistics of a column. A column of short vectors has one set for each position, as `name[0]` and so on."""
    found = [statistics[name]] if name in statistics else []
    while (place := f"{name}[{len(found)}]") in statistics:
        found.append(statistics[place])
    return found


def choose(columns: Mapping[str, Mapping[str, Any]], statistics: Mapping[str, Statistics] | None) -> dict[str, str]:
    """Choose the form of each column of a manifest that has nulls."""
    forms = {}
    for name, facts in columns.items():
        if not facts["nulls"]:
            continue
        own, match = _statistics_of(name, statistics or {}), _INTEGERS_OR_BOOLEANS.match(facts["type"])
        # The statistics are floats, which round 2**53 + 1 to 2**53. So a bound of exactly 2**53 counts as too large.
        is_long = bool(match) and any(abs(end or 0) >= EXACT_IN_FLOAT for one in own for end in (one.low, one.high))
        if facts["tensor"]:
            forms[name] = EXACT if is_long else FLOAT
        elif match and any(one.null_items for one in own):
            forms[name] = EXACT if is_long or match[1] == "bool" else FLOAT
    return forms
