"""Splits by time. An instant is in microseconds since 1970, and a time without a time zone is taken as UTC."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from airflow_provider_rayxla.protocol.errors import ConfigurationError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DROP = "drop"


def as_instant(text: str) -> int:
    moment = datetime.fromisoformat(text.strip())
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def read_instant(name: str, value: object) -> int:
    """The argument `name`, which is a date, a time or the text of one."""
    try:
        return as_instant(str(value))
    except ValueError:
        raise ConfigurationError(f"{name} is {value!r}, but must be an ISO date or time.") from None


def as_text(instant: int) -> str:
    return (_EPOCH + timedelta(microseconds=instant)).isoformat()


@dataclass(frozen=True)
class Times:
    """The range of a file's time column, and its number of nulls. `first` and `last` are None if it has no times."""

    first: int | None = None
    last: int | None = None
    nulls: int = 0

    def __add__(self, other: "Times") -> "Times":
        known = [time for time in (self.first, self.last, other.first, other.last) if time is not None]
        return Times(min(known, default=None), max(known, default=None), self.nulls + other.nulls)


@dataclass(frozen=True)
class Period:
    """The rows with `start <= column < end`. A bound of None means no limit on that side."""

    column: str
    start: int | None = None
    end: int | None = None
    # Whether the rows with a null in `column` are included too.
    nulls: bool = False

    def overlaps(self, other: "Period") -> bool:
        starts, ends = (
            [at for at in pair if at is not None] for pair in ((self.start, other.start), (self.end, other.end))
        )
        return (self.nulls and other.nulls) or not (starts and ends) or max(starts) < min(ends)

    def within(self, times: Times) -> "Period | None":
        """This period as it applies to a file with these `times`, or None if the file has no row in it.

        A bound that excludes none of the file's rows is dropped. The file then keeps its cache key when that bound
        moves.
        """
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
        text = f"{self.column!r} {' and '.join(bounds) or 'at any time'}"
        return f"{text} or null" if self.nulls else text


@dataclass(frozen=True)
class TimeSplit:
    """Splits by a time column. Each split runs from its own start to the start of the next one."""

    column: str
    starts: dict[str, int | None]
    # Where rows without a time go: to the split of this name, or `DROP`. With None, such a row is an error.
    nulls: str | None = None
    # Where the last split ends. None means no limit.
    end: int | None = None

    def period(self, split: str) -> Period:
        start = self.starts[split]
        later = (at for at in self.starts.values() if at is not None and (start is None or at > start))
        return Period(self.column, start, min(later, default=self.end), self.nulls == split)
