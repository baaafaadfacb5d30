"""Splits by time. An instant is in microseconds since 1970, and whatever has no zone counts as UTC."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DROP = "drop"


def as_instant(text: str) -> int:
    moment = datetime.fromisoformat(text.strip())
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def as_text(instant: int) -> str:
    return (_EPOCH + timedelta(microseconds=instant)).isoformat()


@dataclass(frozen=True)
class Times:
    """What a file has in a column of times: its first and last, unless it has none, and a count of nulls."""

    first: int | None = None
    last: int | None = None
    nulls: int = 0

    def __add__(self, other: "Times") -> "Times":
        known = [time for time in (self.first, self.last, other.first, other.last) if time is not None]
        return Times(min(known, default=None), max(known, default=None), self.nulls + other.nulls)


@dataclass(frozen=True)
class Period:
    """The rows whose `column` is from `start` until before `end`. None is open. With `nulls`, also those without."""

    column: str
    start: int | None = None
    end: int | None = None
    nulls: bool = False

    def overlaps(self, other: "Period") -> bool:
        starts, ends = (
            [at for at in pair if at is not None] for pair in ((self.start, other.start), (self.end, other.end))
        )
        return (self.nulls and other.nulls) or not (starts and ends) or max(starts) < min(ends)

    def within(self, times: Times) -> "Period | None":
        """With only the bounds that cut such a file, so that others can move. None if it has no row in this period."""
        nulls = self.nulls and times.nulls > 0
        if times.first is None or times.last is None or not self.overlaps(Period("", times.first, times.last + 1)):
            return Period(self.column, 0, 0, True) if nulls else None
        start = self.start if self.start is not None and self.start > times.first else None
        end = self.end if self.end is not None and self.end <= times.last else None
        return Period(self.column, start, end, nulls or not times.nulls)

    @property
    def is_everything(self) -> bool:
        return self.start is None and self.end is None and self.nulls

    def __str__(self) -> str:
        bounds = [
            f"{word} {as_text(at)}" for word, at in (("from", self.start), ("before", self.end)) if at is not None
        ]
        return f"{self.column!r} {' and '.join(bounds) or 'at any time'}{' or null' * self.nulls}"


@dataclass(frozen=True)
class TimeSplit:
    """Each split runs from its start to the next one's, and the last until `end`, if there is one.

    `nulls` is a split's name or `DROP`, or None if rows without a time are an error.
    """

    column: str
    starts: dict[str, int | None]
    nulls: str | None = None
    end: int | None = None

    def period(self, split: str) -> Period:
        start = self.starts[split]
        later = (at for at in self.starts.values() if at is not None and (start is None or at > start))
        return Period(self.column, start, min(later, default=self.end), self.nulls == split)
