"""Evaluating a table's filter on Arrow rows."""

from datetime import time
from functools import reduce
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.protocol.conditions import Condition
from airflow_provider_rayxla.protocol.periods import as_instant

_COMPARE = {"=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


def typed(value: Any, kind: pa.DataType) -> pa.Scalar:
    """Convert a value of a condition to its column's type. Raise ValueError if that would change it."""
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        instant = pa.scalar(as_instant(str(value)), pa.timestamp("us", "UTC"))
        if (result := instant.cast(kind)).cast(instant.type) != instant:
            raise ValueError("it has a time of day")
        return result
    if pa.types.is_time(kind):
        return pa.scalar(time.fromisoformat(str(value)), kind)
    if kind == pa.binary(16) and isinstance(value, str) and len(value) == 36:
        return pa.scalar(UUID(value).bytes, kind)
    if isinstance(value, bytes):
        return pa.scalar(value).cast(kind)
    return pa.scalar(str(value)).cast(kind)


def matches(table: pa.Table, condition: Condition) -> Any:
    """Return for each row whether it meets the condition, or null where a null or a NaN is compared."""
    operator, *operands = condition
    if operator in ("and", "or"):
        return reduce(pc.and_kleene if operator == "and" else pc.or_kleene, (matches(table, c) for c in operands))
    values = table[operands[0]]
    if operator in ("is null", "is not null"):
        return values.is_null() if operator == "is null" else values.is_valid()
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
    if operator in _COMPARE:
        return pc.call_function(_COMPARE[operator], [values, typed(operands[1], values.type)])
    found = pc.is_in(values, pa.array([typed(value, values.type) for value in operands[1]], values.type))
    return pc.and_(values.is_valid(), found if operator == "in" else pc.invert(found))
