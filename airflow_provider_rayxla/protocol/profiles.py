"""A profile: the statistics of some raw rows, column by column. Profiles merge, so no row is read twice for them.

Airflow compares profiles, and may have no NumPy, so this is plain Python.
"""

import base64
import re
import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from airflow_provider_rayxla.protocol import statistics
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.statistics import Statistics

# The ranks at which a column's quantiles are kept.
RANKS = (0, 0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99, 1)
MOST_FREQUENT = 32
MOST_HASHES = 64

NUMBER, TIME, TEXT, OTHER, EMPTY = "number", "time", "text", "other", "empty"

# The share of the values that each quantile stands for.
_WEIGHTS = [end - start for start, end in pairwise([0, *((one + two) / 2 for one, two in pairwise(RANKS)), 1])]
_NAME_OF_AN_ID = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|guid|ssn|iban|e?mail|phone|name|login|token|no|nr|number"
    r"|(user|account|customer|client|patient|member|card)(id|name)?)s?\d*$)|[a-z](I[dD]|Name|No|Number)$"
)
_LEAST_LONG_NUMBER = 10**6
_MOST_CATEGORIES, _LONGEST_CATEGORY = 200, 40


def names_an_id(column: str) -> bool:
    return bool(_NAME_OF_AN_ID.search(column))


@dataclass(frozen=True)
class ColumnProfile:
    """One column. A time counts as its seconds since 1970."""

    # The name of its Arrow type in its own file, and the kind of values that it was measured as.
    type: str
    kind: str
    # The number of values, and how many of those are missing or not finite.
    values: int
    nulls: int
    # At `RANKS`, from a sample but for the two ends. For text, bytes and lists they are those of the lengths.
    quantiles: list[float] = field(default_factory=list)
    mean: float | None = None
    deviation: float | None = None
    # The counts of the most frequent values, as text. No other value has a count above `most_of_others`.
    frequent: dict[str, int] = field(default_factory=dict)
    most_of_others: int = 0
    # The smallest 32-bit hashes of the distinct values, in base64. How small they are tells how many there are.
    hashes: str = ""
    # The sum of all values' hashes. It is the same for the same values in any order.
    checksum: int = 0
    # Whether they are whole numbers of which none was seen twice, as with an id.
    unique: bool = False

    @property
    def known(self) -> int:
        return self.values - self.nulls

    @property
    def smallest_hashes(self) -> tuple[int, ...]:
        data = base64.b64decode(self.hashes)
        return struct.unpack(f"<{len(data) // 4}I", data)

    @property
    def distinct(self) -> int | None:
        """The number of distinct values. Above 63 it is an estimate, with a standard error of 13%."""
        hashes = self.smallest_hashes
        if len(hashes) < MOST_HASHES:
            return len(hashes) if hashes or not self.known else None
        return min(self.known, round((MOST_HASHES - 1) * 2**32 / (hashes[-1] + 1)))

    @property
    def looks_like_ids(self) -> bool:
        """Whether it has whole numbers that never repeat, or that are all long."""
        is_long = self.kind == NUMBER and all(
            value >= _LEAST_LONG_NUMBER and value % 1 == 0 for value in self.quantiles
        )
        return self.unique or is_long

    def quantile(self, rank: float) -> float:
        """The quantile at the first of `RANKS` that is not below `rank`."""
        return self.quantiles[min(bisect_left(RANKS, rank - 1e-9), len(RANKS) - 1)]

    def is_private(self, name: str) -> bool:
        """Whether it seems to hold ids or free text, whose values must stay out of XCom and the log."""
        if self.kind != TEXT:
            return self.kind == NUMBER and (names_an_id(name) or self.looks_like_ids)
        is_prose = any("@" in value or value.count(" ") > 2 for value in self.frequent)
        is_varied = (self.distinct or 0) > min(_MOST_CATEGORIES, self.known / 3)
        return names_an_id(name) or is_prose or is_varied or self.quantiles[-1] > _LONGEST_CATEGORY

    @property
    def moments(self) -> Statistics:
        low, high = (self.quantiles[0], self.quantiles[-1]) if self.kind in (NUMBER, TIME) else (None, None)
        return Statistics(self.values, self.nulls, low, high, self.mean, self.deviation)


@dataclass(frozen=True)
class Profile:
    rows: int = 0
    columns: dict[str, ColumnProfile] = field(default_factory=dict)

    def to_json(self) -> Json:
        """As `codec.to_json`, which would take longer than measuring the rows did."""
        return {"rows": self.rows, "columns": {name: vars(column) for name, column in self.columns.items()}}

    @classmethod
    def from_json(cls, body: Json) -> "Profile":
        known = ColumnProfile.__dataclass_fields__
        columns = {n: ColumnProfile(**{k: v for k, v in c.items() if k in known}) for n, c in body["columns"].items()}
        return cls(body["rows"], columns)


def encode_hashes(hashes: Sequence[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(hashes)}I", *hashes)).decode()


def _merged_quantiles(parts: Sequence[ColumnProfile]) -> list[float]:
    points = sorted(
        (value, weight * part.known) for part in parts for value, weight in zip(part.quantiles, _WEIGHTS, strict=True)
    )
    below = list(accumulate(weight for _, weight in points))
    return [points[min(bisect_left(below, rank * below[-1]), len(points) - 1)][0] for rank in RANKS[:-1]] + [
        points[-1][0]
    ]


def _merged_frequent(parts: Sequence[ColumnProfile]) -> tuple[dict[str, int], int]:
    """A count is too low by what the parts that left its value out had of it."""
    counts = Counter[str]()
    for part in parts:
        counts.update(part.frequent)
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    dropped = ranked[MOST_FREQUENT][1] if len(ranked) > MOST_FREQUENT else 0
    return dict(ranked[:MOST_FREQUENT]), dropped + sum(part.most_of_others for part in parts)


def merge_columns(parts: Sequence[ColumnProfile]) -> ColumnProfile:
    """If the parts have values of several kinds, those of the last kind stand for all."""
    filled = [part for part in parts if part.known]
    if len(parts) == 1:
        return parts[0]
    values, nulls = sum(part.values for part in parts), sum(part.nulls for part in parts)
    if not filled:
        return ColumnProfile(parts[-1].type, EMPTY, values, nulls)
    alike = [part for part in filled if part.kind == filled[-1].kind]
    moments = statistics.merge_column([part.moments for part in alike])
    hashes = [value for part in alike for value in part.smallest_hashes]
    distinct = set(hashes)
    return ColumnProfile(
        filled[-1].type,
        filled[-1].kind,
        values,
        nulls,
        _merged_quantiles([part for part in alike if part.quantiles]) if filled[-1].quantiles else [],
        moments.mean,
        moments.deviation,
        *_merged_frequent(alike),
        encode_hashes(sorted(distinct)[:MOST_HASHES]),
        sum(part.checksum for part in alike) % 2**48,
        all(part.unique for part in alike) and len(distinct) == len(hashes),
    )


def merge(profiles: Iterable[Profile]) -> Profile:
    """A column that some of them lack is null in those."""
    parts = [profile for profile in profiles if profile.rows]
    if len(parts) < 2:
        return next(iter(parts), Profile())
    names = dict.fromkeys(name for part in parts for name in part.columns)
    columns = {
        name: merge_columns(
            [part.columns.get(name) or ColumnProfile("null", EMPTY, part.rows, part.rows) for part in parts]
        )
        for name in names
    }
    return Profile(sum(part.rows for part in parts), columns)
