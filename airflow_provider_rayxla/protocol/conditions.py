"""A table's `filter` as JSON, a form that can be sent to the cluster and translated for both Delta and Iceberg.

A condition is `["and" | "or", *conditions]`, `[comparison, column, value]`, `["in" | "not in", column, values]` or
`["is null" | "is not null", column]`. As in SQL, a comparison with a null is never true.
"""

from typing import Any

Condition = list[Any]

_PAIRS = {"and": "or", "=": "!=", "<": ">=", ">": "<=", "in": "not in", "is null": "is not null"}
OPPOSITES = {**_PAIRS, **{other: one for one, other in _PAIRS.items()}}


def negated(condition: Condition) -> Condition:
    operator, *operands = condition
    return [OPPOSITES[operator], *(map(negated, operands) if operator in ("and", "or") else operands)]


def failing(condition: Condition) -> Condition:
    """The condition that matches every row that `condition` does not match.

    A row with a null matches neither a comparison nor its `negated` form, so such rows are added here.
    """
    operator, *operands = condition
    if operator in ("and", "or"):
        return [OPPOSITES[operator], *map(failing, operands)]
    return ["or", negated(condition), ["is null", operands[0]]] if operands[1:] else negated(condition)


def comparisons(condition: Condition) -> list[Condition]:
    return [one for c in condition[1:] for one in comparisons(c)] if condition[0] in ("and", "or") else [condition]
