"""Judging a file's profile by how much the files before it differ from each other.

Each rule takes one number from a profile, such as the share of nulls. It is an anomaly if that lies outside the range
of the earlier files' numbers by more than a margin. The margin grows with that range, and is never less than what would
matter and what chance explains. This is plain Python, since it runs in Airflow.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import pairwise
from statistics import median

from airflow_provider_rayxla.protocol import profiles
from airflow_provider_rayxla.protocol.profiles import (
    EMPTY,
    MOST_HASHES,
    NUMBER,
    RANKS,
    TEXT,
    TIME,
    ColumnProfile,
    Profile,
)

# With this many files, every weekday is there twice. The most extreme file on each side is then left out of the range.
_ENOUGH_TO_TRIM = 14
# A column with this few values is judged by their shares, since its quantiles jump.
_FEW_VALUES = 12
_FEWEST_ROWS = 10
# What is less likely than this did not happen by chance.
_NO_CHANCE = 1e-6
_RANKS = {0.5: "median", 0.95: "95th percentile", 0.05: "5th percentile", 0.75: "75th percentile"}
_RANKS |= {0.25: "25th percentile", 0.99: "99th percentile", 0.01: "1st percentile"}
_CALENDAR = re.compile(
    r"((?i:year|quarter|month|week|day|hour|season|period)|(?<![a-z])(?i:date)|Date)(s|end|of\w+)?(?![a-z])"
    r"|^(?i:dow|doy|ds|dt)$"
)
_TEN_YEARS = 10 * 365 * 86400


@dataclass(frozen=True)
class Finding:
    """`what` goes on from the file's name, and ends with what is usual. `column` is None for the file as a whole."""

    column: str | None
    what: str


@dataclass(frozen=True)
class _Range:
    low: float
    high: float
    # With few files, little is known of how they differ, so margins are wider.
    caution: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "_Range":
        """The last value is never left out, so that a change which a person has accepted is usual at once."""
        ordered = sorted(values)
        ordered = [*ordered[1:-1], values[-1]] if len(values) >= _ENOUGH_TO_TRIM else ordered
        return cls(min(ordered), max(ordered), min(2, 1 + 4 / len(values)))

    def margin(self, least: float, share_of_range: float) -> float:
        return self.caution * max(least, share_of_range * (self.high - self.low))

    def side(self, value: float, least: float, share_of_range: float) -> int:
        """1 for a value that is too high, -1 for one that is too low, and otherwise 0."""
        margin = self.margin(least, share_of_range)
        return (value > self.high + margin) - (value < self.low - margin)

    def shown(self, show: Callable[[float], str]) -> str:
        return " to ".join(dict.fromkeys([show(self.low), show(self.high)]))


def _angle(share: float) -> float:
    """Cohen's transform of a share, whose noise in n rows is 1 / sqrt(n) whatever the share."""
    return 2 * math.asin(math.sqrt(min(1, max(0, share))))


def _share(angle: float) -> float:
    return math.sin(min(math.pi, max(0, angle)) / 2) ** 2


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or not share else f"{share:.1%}"


def as_text(value: float, kind: str = NUMBER) -> str:
    if kind == TIME and -6e10 < value < 2.5e11:
        return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _family(column: ColumnProfile) -> str:
    """Types between which files change without a reason, such as whole numbers and floats, are one family."""
    if column.kind == TIME:
        return "times"
    type = column.type.removeprefix("dictionary<values=")
    families = {
        "numbers": ("int", "uint", "float", "double", "halffloat", "decimal"),
        "text": ("string", "large_string"),
        "lists": ("list", "large_list", "fixed_size_list"),
    }
    return next((family for family, starts in families.items() if type.startswith(starts)), type.partition("<")[0])


def _width(column: ColumnProfile) -> float:
    return column.quantile(0.95) - column.quantile(0.05) or column.quantiles[-1] - column.quantiles[0]


def _is_constant(column: ColumnProfile) -> bool:
    return column.distinct == 1


def _share_of_the_leader(column: ColumnProfile) -> float:
    return max(column.frequent.values(), default=0) / column.known


class _Column:
    """The rules for one column. Each returns what is wrong, or None.

    `comparable` says whether the files have about as many rows, without which they hold other numbers of values.
    """

    def __init__(self, name: str, new: ColumnProfile, earlier: Sequence[ColumnProfile], *, comparable: bool) -> None:
        self.name, self.new, self.every, self.comparable = name, new, earlier, comparable
        self.earlier = [column for column in earlier if column.kind == new.kind and column.known]
        self.count = min(new.known, median([column.known for column in self.earlier] or [0]))

    @cached_property
    def is_private(self) -> bool:
        return self.new.is_private(self.name) or profiles.merge_columns(self.every).is_private(self.name)

    def judge(self) -> str | None:
        if found := self._type() or self._nulls():
            return found
        if not self.earlier or not self.new.quantiles or self.count < _FEWEST_ROWS:
            return None
        if self.new.kind == TIME:
            return self._far_off()
        if sum(map(_is_constant, self.earlier)) >= 0.8 * len(self.earlier):
            return self._label()
        if _CALENDAR.search(self.name) and self._is_part_of_a_cycle:
            return None
        if self._advances:
            return self._far_off() or self._distinct() or self._repeats()
        rules = self._quantiles, self._spread, self._frequent, self._stuck, self._distinct, self._repeats
        return next(filter(None, (rule() for rule in rules)), None)

    def _type(self) -> str | None:
        usual = Counter(_family(column) for column in self.every if column.kind != EMPTY)
        if self.new.kind == EMPTY or not usual or _family(self.new) in usual:
            return None
        return f"holds {_family(self.new)}, and held {usual.most_common(1)[0][0]}"

    def _nulls(self) -> str | None:
        usual = _Range.of([_angle(column.nulls / column.values) for column in self.every])
        share, rows = self.new.nulls / self.new.values, min(self.new.values, sum(c.values for c in self.every))
        is_emptied = share == 1 and rows >= _FEWEST_ROWS and _share(usual.high) ** rows < _NO_CHANCE
        # Fewer nulls than usual may be nulls that were filled with zero, which the other rules see.
        if is_emptied or usual.side(_angle(share), 0.3 + 3 / math.sqrt(rows), 0.75) > 0:
            return f"is missing in {percent(share)} of the rows, and was in {usual.shown(lambda a: percent(_share(a)))}"
        return None

    @cached_property
    def _advances(self) -> bool:
        """Whether each file has a range of values of its own, as with ids and with times as numbers."""
        if self.new.kind != NUMBER:
            return False
        ordered, is_named = (
            sorted(self.earlier, key=lambda column: column.quantile(0.5)),
            profiles.names_an_id(self.name),
        )
        if len(ordered) < 3 and not is_named:
            # Ids lie as close together in one file as in the next. Amounts in another unit do not.
            gap, usual = (_width(column) / column.known for column in (self.new, ordered[-1]))
            if not all(column.unique for column in ordered) or not usual / 5 < gap < usual * 5:
                return False
        rank = 0.5 if is_named else 0.1
        apart = sum(after.quantile(rank) > before.quantile(0.75) for before, after in pairwise(ordered))
        return apart >= 0.8 * (len(ordered) - 1)

    @property
    def _is_part_of_a_cycle(self) -> bool:
        """A day's file beside files of whole months has one of their days, and a week's file may have days 29 to 4."""
        low, high = (end(column.quantiles[at] for column in self.earlier) for end, at in ((min, 0), (max, -1)))
        is_few = (self.new.distinct or 0) <= 7 and (
            not self.comparable or median(c.distinct or 0 for c in self.earlier) <= 7
        )
        return is_few and min(low, 0) <= self.new.quantiles[0] and self.new.quantiles[-1] <= high + 31

    def _numbers(self, what: str, value: float, usual: _Range) -> str:
        if self.new.kind not in (NUMBER, TIME):
            return f"has a {what} length of {as_text(value)}, and had {usual.shown(as_text)}"
        if self.is_private:
            nearest = min(max(value, usual.low), usual.high)
            if value * nearest > 0 and abs(math.log10(value / nearest)) > 0.1:
                return f"has a {what} {as_text(float(f'{value / nearest:.2g}'))} times that which it had"
            return f"has a far {'higher' if value > usual.high else 'lower'} {what} than it had"
        show = partial(as_text, kind=self.new.kind)
        return f"has a {what} of {show(value)}, and had {usual.shown(show)}"

    def _far_off(self) -> str | None:
        """Times and ids move on, by any amount. They may not go back, or jump as they do in another unit."""
        medians = [column.quantile(0.5) for column in self.earlier]
        usual, value = _Range(min(medians), max(medians), 1), self.new.quantile(0.5)
        reach = usual.high - usual.low + max(map(_width, self.earlier))
        if self.new.kind == TIME:
            # A time that is not known is often written as 1970.
            earliest = _Range.of([column.quantiles[0] for column in self.earlier])
            if self.new.quantile(0.05) < earliest.low - max(3 * reach, _TEN_YEARS) < value:
                return self._numbers(_RANKS[0.05], self.new.quantile(0.05), earliest)
            is_off = not usual.low - max(3 * reach, _TEN_YEARS / 10) <= value <= usual.high + max(reach, _TEN_YEARS)
        else:
            highest = usual.high + max(10 * reach, usual.high)
            is_off = len(medians) >= 3 and not usual.low - 3 * reach <= value <= highest
        return self._numbers("median", value, usual) if is_off else None

    def _label(self) -> str | None:
        """A column with one value in each file: its date, its region, or a setting such as the currency."""
        labels = {value for column in self.earlier for value in column.frequent}
        if self.new.kind == NUMBER:
            usual = _Range(min(c.quantiles[0] for c in self.earlier), max(c.quantiles[-1] for c in self.earlier), 1)
            # A calendar moves on by one, as from 2025 to 2026 or from 202512 to 202601, or it starts over.
            step = 31 if _CALENDAR.search(self.name) else 1
            least = max(step if all(c.quantiles[0] % 1 == 0 for c in self.earlier) else 0, abs(usual.high) / 4)
            odd = [v for v in (self.new.quantile(0.05), self.new.quantile(0.95)) if usual.side(v, least, 3)]
            odd = [value for value in odd if value not in (0, 1) or not _CALENDAR.search(self.name)]
            return self._numbers("value", odd[0], usual) if odd else None
        is_setting = len(labels) == 1 and len(self.earlier) > 1 and not _CALENDAR.search(self.name)
        return self._frequent() if is_setting and not re.search(r"\d", min(labels)) else None

    def _quantiles(self) -> str | None:
        if self.new.kind == NUMBER and median(column.distinct or 0 for column in self.earlier) <= _FEW_VALUES:
            return self._out_of_range()
        least = 0.15 * median(map(_width, self.earlier))
        # Lengths change by a character or two without a reason.
        least = least if self.new.kind == NUMBER else max(2, 2 * least)
        # The quantile is compared with the earlier files' at a rank that is further out, to allow for chance and ties.
        slack = 0.1 + 3.5 / math.sqrt(self.count)
        for rank, name in _RANKS.items():
            value, outer = self.new.quantile(rank), [_share(_angle(rank) + way * slack) for way in (-1, 1)]
            if self.count * min(rank, 1 - rank) < 4:
                continue
            lower = max(one for one in RANKS if one <= outer[0])
            below, above = (_Range.of([column.quantile(at) for column in self.earlier]) for at in (lower, outer[1]))
            if below.side(value, least, 1) < 0 or above.side(value, least, 1) > 0:
                return self._numbers(name, value, _Range.of([column.quantile(rank) for column in self.earlier]))
        return None

    def _out_of_range(self) -> str | None:
        usual = _Range(min(c.quantiles[0] for c in self.earlier), max(c.quantiles[-1] for c in self.earlier), 1)
        ranks = (0.99, 0.01) if self.count >= 400 else (0.5,)
        odd = [rank for rank in ranks if usual.side(self.new.quantile(rank), 0, 3)]
        return self._numbers(_RANKS[odd[0]], self.new.quantile(odd[0]), usual) if odd else None

    def _spread(self) -> str | None:
        """A column that centers on zero keeps its median in another unit."""
        widths = [column.quantile(0.9) - column.quantile(0.1) for column in (self.new, *self.earlier)]
        if self.new.kind != NUMBER or min(widths) <= 0 or (self.new.distinct or 0) <= _FEW_VALUES:
            return None
        usual = _Range.of([math.log(width) for width in widths[1:]])
        if not usual.side(math.log(widths[0]), 0.4 + 6 / math.sqrt(self.count), 0.75):
            return None
        return self._numbers("spread", widths[0], _Range(math.exp(usual.low), math.exp(usual.high), 1))

    def _frequent(self) -> str | None:
        def share(column: ColumnProfile, value: str, *, at_most: bool) -> float:
            return (column.frequent.get(value, 0) + (column.most_of_others if at_most else 0)) / column.known

        seen = Counter(value for column in self.earlier for value in column.frequent)
        leaders = [max(column.frequent, key=column.frequent.__getitem__) for column in self.earlier if column.frequent]
        # Where each file has a value of its own, such as its week, a new one is a surprise only if it is far more
        # frequent.
        if leaders and median(seen[value] for value in leaders) < len(self.earlier) / 2:
            most = max(map(_share_of_the_leader, self.earlier))
            if not self.comparable or _share_of_the_leader(self.new) < max(0.25, 4 * most):
                return None
        # For a rare label, a few points are a large change.
        rarer = _angle(1 - median(map(_share_of_the_leader, self.earlier))) if len(seen) == 2 else 1
        least = min(0.3, max(0.1, rarer)) + 4 / math.sqrt(self.count)
        for way, values in ((1, self.new.frequent), (-1, seen)):
            for value in values:
                usual = _Range.of([_angle(share(column, value, at_most=way > 0)) for column in self.earlier])
                if usual.side(_angle(share(self.new, value, at_most=way < 0)), least, 0.75) == way:
                    before = _Range.of([share(column, value, at_most=False) for column in self.earlier]).shown(percent)
                    named = "one value" if self.is_private else repr(value) if self.new.kind == TEXT else value
                    now = percent(share(self.new, value, at_most=False))
                    return f"is {named} in {now} of the rows, and was in {before}"
        return None

    def _stuck(self) -> str | None:
        """A rare label that is never set moves its share by too little for the other rules."""
        if not _is_constant(self.new) or any(map(_is_constant, self.earlier)):
            return None
        if max(map(_share_of_the_leader, self.earlier)) ** self.new.known >= _NO_CHANCE:
            return None
        return "has the same value in every row, and had several"

    def _distinct(self) -> str | None:
        counts = [column.distinct or 0 for column in self.earlier]
        if not self.new.distinct or min(counts) < 2:
            return None
        # The limit is three standard errors of the estimate below one value for each row.
        is_doubled = not self.new.unique and self.new.distinct < 0.62 * self.new.known
        if is_doubled and all(column.unique for column in self.earlier) and self.comparable:
            return f"has about {self.new.distinct:,} distinct values in {self.new.known:,} rows, and had no repeats"
        # Fewer rows have fewer distinct values.
        fewer = max(0, math.log(median(column.known for column in self.earlier) / self.new.known))
        usual = _Range.of([math.log(count) for count in counts])
        if usual.side(math.log(self.new.distinct) + fewer, 0.8, 1) >= 0:
            return None
        before = usual.shown(lambda size: f"{math.exp(size):,.0f}")
        return f"has {self.new.distinct:,} distinct value{'s' if self.new.distinct > 1 else ''}, and had {before}"

    def _repeats(self) -> str | None:
        """The share of its distinct values that other files have too. Recoded keys lower it, and old rows raise it."""
        hashes = [column.smallest_hashes for column in self.earlier]
        if len(hashes) < 3:
            return None
        seen = Counter(value for own in hashes for value in own)
        # A file's hashes say nothing about a value whose hash is above the largest that it kept.
        limit = median(own[-1] if len(own) == MOST_HASHES else 2**32 for own in hashes)
        own, *others = ([value for value in one if value <= limit] for one in (self.new.smallest_hashes, *hashes))
        if min(map(len, (own, *others))) < 16:
            return None
        usual = _Range.of([sum(seen[value] > 1 for value in one) / len(one) for one in others])
        share = sum(value in seen for value in own) / len(own)
        side = usual.side(share, 0.4, 1)
        # Ids that move on are known less and less.
        if not side or (side < 0 and self._advances):
            return None
        before = usual.shown("{:.0%}".format)
        return f"shares about {share:.0%} of its distinct values with other files, and shared {before}"


def _rows(new: Profile, earlier: Sequence[Profile]) -> Finding | None:
    sizes = [math.log(profile.rows) for profile in earlier if profile.rows]
    # Empty files have a rule of their own, since one of them would stretch the range over every size.
    if not sizes or (not new.rows and (len(earlier) - len(sizes) > 1 or not earlier[-1].rows)):
        return None
    usual = _Range.of(sizes)
    least = max(0.2, 3 / math.sqrt(math.exp(usual.low)))
    # Equal counts show that there is no chance in them, as with one row for each shop and hour.
    least = 0.2 if len(sizes) > 2 and usual.low == usual.high else least
    if new.rows and not usual.side(math.log(new.rows), least, 0.5):
        return None
    return Finding(None, f"has {new.rows:,} rows, against {usual.shown(lambda size: f'{math.exp(size):,.0f}')}")


def fingerprint(profile: Profile) -> object:
    """The same for two files with the same rows, even in another order or under another date. None if too few vary."""
    varied = [
        (name, column.nulls, column.checksum)
        for name, column in sorted(profile.columns.items())
        if (column.distinct or 0) > 1 and column.kind != TIME
    ]
    is_telling = any(
        (column.distinct or 0) >= _FEWEST_ROWS for column in profile.columns.values() if column.kind != TIME
    )
    return (profile.rows, *varied) if is_telling else None


def judge(new: Profile, earlier: Sequence[Profile], *, by_size: bool = True) -> list[Finding]:
    """`earlier` has at least one file, and the nearest last. Without `by_size`, any number of rows is fine."""
    found = [finding] if by_size and (finding := _rows(new, earlier)) else []
    if not new.rows or not (earlier := [profile for profile in earlier if profile.rows]):
        return found
    comparable = abs(math.log(new.rows / median(profile.rows for profile in earlier))) < math.log(3)
    for name in dict.fromkeys([*new.columns, *earlier[-1].columns]):
        before = [profile.columns[name] for profile in earlier if name in profile.columns]
        if name not in new.columns:
            is_usual = len(before) == len(earlier) and any(column.known for column in before)
            what = "is gone, and was there" if is_usual and "[" not in name else None
        elif not before:
            what = "is new, and was not there" if new.columns[name].known and "[" not in name else None
        else:
            what = _Column(name, new.columns[name], before, comparable=comparable).judge()
        if what:
            found.append(Finding(name, what))
    return found
