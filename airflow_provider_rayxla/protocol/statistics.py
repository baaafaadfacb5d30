"""Statistics of a column that can be merged, so that a dataset's follow from those of its shards."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """The statistics of one column."""

    # The number of values, including the nulls.
    values: int
    # How many of them are missing or not finite.
    nulls: int
    # These four describe the remaining values. They are None unless the column is numeric.
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    deviation: float | None = None
    # For a column of variable-length lists, the nulls inside the lists. `nulls` also counts the lists that are
    # themselves null.
    null_items: int = 0


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def merge_column(parts: Sequence[Statistics]) -> Statistics:
    values, nulls = sum(part.values for part in parts), sum(part.nulls for part in parts)
    filled = [part for part in parts if part.values > part.nulls]
    ends = [end for part in filled for end in (part.low, part.high) if end is not None]
    moments = [
        ((part.values - part.nulls) / (values - nulls), part.mean, part.deviation)
        for part in filled
        if part.mean is not None and part.deviation is not None
    ]
    mean = deviation = None
    if moments and len(moments) == len(filled):
        # The means are summed as offsets from the first one, so that a constant column keeps its exact value.
        first = moments[0][1]
        mean = first + sum(share * (own - first) for share, own, _ in moments)
        deviation = math.hypot(*(math.sqrt(share) * math.hypot(spread, own - mean) for share, own, spread in moments))
    low, high, null_items = min(ends, default=None), max(ends, default=None), sum(part.null_items for part in parts)
    return Statistics(values, nulls, low, high, finite(mean), finite(deviation), null_items)


def merge(shards: Iterable[Mapping[str, Statistics] | None]) -> dict[str, Statistics] | None:
    """Merge the statistics of shards, column by column. Returns None if any shard has none, as in format 1."""
    columns: dict[str, list[Statistics]] = {}
    for shard in shards:
        if shard is None:
            return None
        for name, own in shard.items():
            columns.setdefault(name, []).append(own)
    return {name: merge_column(parts) for name, parts in columns.items()}
