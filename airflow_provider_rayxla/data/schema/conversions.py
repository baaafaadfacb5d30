"""Converting text to numbers, booleans and dates. Each function raises ValueError rather than change a value."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.read_options import TIMESTAMP_TYPE
from airflow_provider_rayxla.data.schema.value_shapes import FALSE_WORDS, TRUE_WORDS


def arrow_type(name: str) -> pa.DataType:
    """Return the type that a name in `column_types` stands for."""
    if exact := TIMESTAMP_TYPE.fullmatch(name):
        return pa.timestamp(exact["unit"], exact["zone"])
    return pa.type_for_alias({"date": "date32", "timestamp": "timestamp[us]"}.get(name, name))


def cast(values: pa.Array, name: str) -> pa.Array:
    """Cast values that already have a type to the type that `column_types` names."""
    kind = arrow_type(name)
    if name == "timestamp" and pa.types.is_timestamp(values.type):
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    # A user who declares a float type accepts its rounding.
    result = values.cast(kind, safe=not pa.types.is_floating(kind))
    # Arrow's cast would silently treat a number as a time or a local time as UTC, and cut a time down to its date.
    is_exact_time = "[" in name
    if is_exact_time and (not pa.types.is_temporal(values.type) or _has_zone(values.type) != _has_zone(kind)):
        raise ValueError("another kind of time")
    if is_exact_time and not result.cast(values.type).equals(values):
        raise ValueError("changed")
    return result


def _has_zone(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) and kind.tz is not None


def magnitude(numbers: pa.Array) -> float:
    """Return the largest absolute value, or 0 if there are no values."""
    bounds: dict[str, float | None] = pc.min_max(numbers).as_py()
    return max(abs(bound or 0) for bound in bounds.values())


def largest_whole(numbers: pa.Array) -> float:
    """Return the largest magnitude among the integers in this text. It is below 2**63 if int64 holds them all."""
    whole = numbers.filter(pc.ascii_is_decimal(pc.ascii_ltrim(numbers, "-")))
    try:
        return min(magnitude(whole.cast(pa.int64())), 2**63 - 1)
    except ValueError:
        return 2**63


def plain_numbers(values: pa.Array, decimal: str, group_marks: str) -> pa.Array:
    """Rewrite numbers so that Arrow can parse them: no thousands separators, a decimal point, and no plus sign."""
    text = values.buffers()[2].to_pybytes()
    for old, new in (*((mark, "") for mark in group_marks), (decimal, "."), ("\u2212", "-")):
        if old != new and old.encode() in text:
            values = pc.replace_substring(values, old, new)
    return pc.ascii_ltrim(values, "+")


def to_bool(values: pa.Array) -> pa.Array:
    words = pc.ascii_lower(values)
    places = pc.index_in(words, pa.array([*TRUE_WORDS, *FALSE_WORDS]))
    if places.null_count > values.null_count:
        raise ValueError("neither true nor false")
    return pc.less(places, len(TRUE_WORDS))


def to_timestamps(values: pa.Array, formats: Iterable[str]) -> pa.Array:
    """Parse each value with the first format that fits. Arrow's own strptime would read 31 February as 3 March."""
    encoded = values.dictionary_encode()
    words = encoded.dictionary.to_numpy(zero_copy_only=False)
    parsed = []
    for format in formats:
        zone = "UTC" if "%z" in format else None
        times = pd.to_datetime(words, format=format, errors="coerce", utc=bool(zone))
        parsed.append(pa.array(times).cast(pa.timestamp("us", zone)))
    known = pc.coalesce(*parsed)
    if known.null_count:
        raise ValueError("not a date")
    return known.take(encoded.indices)


def first_refused(values: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> Any:
    """Find by bisection the first value for which `convert` fails. It must fail for at least one."""
    while len(values) > 1:
        half = len(values) // 2
        try:
            convert(values[:half])
            values = values[half:]
        except (ValueError, pa.ArrowException):
            values = values[:half]
    return values[0].as_py()
