"""Joins: what the user asked for, and how well the rows matched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate, zip_longest
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some

# A share of unmatched rows counts as no accident if training's share would give it less often than this.
_CHANCE = 1e-3
# Each worker holds a joined table in memory. Its files are refused at once from a quarter of that size.
MOST_TABLE_BYTES = 2 << 30


@dataclass(frozen=True)
class Join:
    """One entry of the argument `joins`."""

    # Patterns as the user wrote them. For a DataFrame or records, the URI of their copy in the store.
    source: list[str]
    # Each pair is a column of the rows, and the table's column that it must equal.
    on: list[list[str]]
    # Such a pair for the time, if the table's latest row that is not later is taken.
    as_of: list[str] | None = None
    # The most seconds by which that row may be earlier.
    tolerance: float | None = None
    # Put before the names of the table's columns.
    prefix: str = ""
    format: str | None = None
    read_options: Json = field(default_factory=dict)

    @property
    def pairs(self) -> list[list[str]]:
        return [*self.on, self.as_of] if self.as_of else self.on

    @property
    def rule(self) -> list[object]:
        """What decides the joined rows, apart from the table itself."""
        return [self.on, self.as_of, self.tolerance, self.prefix]

    def __str__(self) -> str:
        return name_some(self.source, 2)


def too_large(join: Join) -> DataError:
    return DataError(
        f"The joined table {join} is too large: it may take {MOST_TABLE_BYTES >> 30} GiB in memory, and its files "
        f"{MOST_TABLE_BYTES >> 22} MiB. Join a table with fewer rows or columns, or join it before this task."
    )


def check_size(join: Join, bytes_in_files: int) -> None:
    if bytes_in_files > MOST_TABLE_BYTES // 4:
        raise too_large(join)


def one_for_each(joins: Sequence[Join], sources: Any) -> list[Any]:
    """The argument `join_sources`: another source for each join, or None where the model's own is kept."""
    if sources is not None and (not isinstance(sources, list | tuple) or len(sources) != len(joins)):
        raise ConfigurationError(
            f"join_sources must be a list with a source or None for each of the model's {len(joins)} joins"
            f"{''.join(f'; {join}' for join in joins)}."
        )
    return [None] * len(joins) if sources is None else list(sources)


@dataclass(frozen=True)
class Matches:
    """How some rows fared in one join."""

    rows: int = 0
    unmatched: int = 0
    # For a join as of a time, a histogram of how much earlier the matches were. Entry n counts those that took n bits
    # as a number of seconds.
    ages: list[int] = field(default_factory=list)

    def __add__(self, other: "Matches") -> "Matches":
        ages = [one + two for one, two in zip_longest(self.ages, other.ages, fillvalue=0)]
        return Matches(self.rows + other.rows, self.unmatched + other.unmatched, ages)

    @property
    def share(self) -> float:
        return self.unmatched / max(self.rows, 1)


@dataclass(frozen=True)
class JoinFacts:
    """What a dataset or a model records about one of its joins."""

    # Identifies the table's files.
    version: str
    # By the split that lists the source files.
    matches: dict[str, Matches]
    # For a join as of a time, the usual seconds from one of a key's rows to the next, and from the first to the last.
    step: float = 0
    span: float = 0

    @property
    def total(self) -> Matches:
        return sum(self.matches.values(), Matches())

    def _outdated_bits(self, join: Join) -> int | None:
        """The entry of `Matches.ages` from which a match is far older than nearly all in training.

        A join as of a time always finds a row, however long ago the table was last updated. There is no limit for a
        table whose rows stay valid for about as long as it reaches, such as a list of prices.
        """
        ages = self.total.ages
        if join.tolerance is not None or not ages:
            return None
        usual = next(bits for bits, count in enumerate(accumulate(ages)) if count >= 0.95 * sum(ages))
        bits = max(usual, int(self.step).bit_length()) + 2
        return bits if 2 ** (bits - 1) <= self.span else None

    def check(self, join: Join, found: Matches) -> None:
        """Refuse rows of which far more have no match, or only an outdated one, than in this training data."""
        trained, bits = self.matches.get("train") or self.total, self._outdated_bits(join)
        before, now = (one.unmatched + (sum(one.ages[bits:]) if bits else 0) for one in (trained, found))
        usual, share = (before + 0.5) / (trained.rows + 1), now / max(found.rows, 1)
        if share <= min(2 * usual + 0.1, (1 + usual) / 2):
            return
        # Chernoff's bound on the chance of so many. A small request may have an unknown key if training had some.
        pairs = ((share, usual), (1 - share, 1 - usual))
        if found.rows * sum(own * math.log(own / other) for own, other in pairs if own) < -math.log(_CHANCE):
            return
        what = "no match"
        if bits and now > found.unmatched:
            what = f"no match, or only one that is {timedelta(seconds=2 ** (bits - 1))} or more old,"
        raise DataError(
            f"{now:,} of {found.rows:,} rows ({share:.0%}) find {what} in the joined table {join}, against "
            f"{before / max(trained.rows, 1):.1%} in training. Bring the table up to date. If these rows are expected, "
            "pass allow_unmatched_rows=True."
        )


@dataclass(frozen=True)
class JoinResult:
    """One join, in a task's result."""

    source: str
    rows: int
    unmatched: int
    unmatched_share: float

    @classmethod
    def of(cls, join: Join, facts: JoinFacts) -> "JoinResult":
        return cls(str(join), facts.total.rows, facts.total.unmatched, facts.total.share)

    def __str__(self) -> str:
        return f"{self.unmatched:,} of {self.rows:,} rows ({self.unmatched_share:.1%}) have no match in {self.source}."
