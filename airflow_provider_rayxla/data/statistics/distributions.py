"""Two profiles of a column as bars over the same bins, for the tab."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from airflow_provider_rayxla.data.statistics.anomalies import as_text
from airflow_provider_rayxla.protocol.profiles import NUMBER, RANKS, TEXT, TIME, ColumnProfile

_MOST_BARS = 10
_EDGES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True)
class Bar:
    """The share of the rows that fall under `label`, in the earlier files and in the new one."""

    label: str
    before: float
    now: float


def _at_most(column: ColumnProfile, value: float) -> float:
    """The share of its known values that are no greater."""
    at = bisect_right(column.quantiles, value)
    if at in (0, len(RANKS)):
        return float(at > 0)
    low, high = column.quantiles[at - 1 : at + 1]
    return RANKS[at - 1] + (RANKS[at] - RANKS[at - 1]) * (value - low) / (high - low)


def _by_range(both: list[ColumnProfile], *, private: bool) -> dict[str, list[float]]:
    kind = both[0].kind
    edges = list({as_text(edge, kind): edge for edge in sorted(c.quantile(r) for c in both for r in _EDGES)}.items())
    labels = [
        f"up to {edges[0][0]}",
        *(f"over {a} to {b}" for (a, _), (b, _) in pairwise(edges)),
        f"over {edges[-1][0]}",
    ]
    if kind not in (NUMBER, TIME):
        labels = [f"length {label}" for label in labels]
    elif private:
        labels = [f"range {number}" for number in range(1, len(labels) + 1)]
    shares = ([end - start for start, end in pairwise([0, *(_at_most(c, edge) for _, edge in edges), 1])] for c in both)
    return {label: pair for label, *pair in zip(labels, *shares, strict=True)}


def _by_value(both: list[ColumnProfile], *, private: bool) -> dict[str, list[float]]:
    shares = {value: [c.frequent.get(value, 0) / c.known for c in both] for column in both for value in column.frequent}
    leading = sorted(shares, key=lambda value: -max(shares[value]))[:_MOST_BARS]
    bars = {
        f"value {at + 1}" if private else repr(v) if both[0].kind == TEXT else v: shares[v]
        for at, v in enumerate(leading)
    }
    return {**bars, "other": [1 - sum(pair[at] for pair in bars.values()) for at in (0, 1)]}


def bars(name: str, before: ColumnProfile | None, now: ColumnProfile | None) -> list[Bar]:
    """None stands for a column that is absent. The values of ids and free text are not named."""
    filled = [column for column in (before, now) if column and column.known]
    private = any(column.is_private(name) for column in filled)
    if len(filled) == 2 and filled[0].kind == filled[1].kind and filled[0].quantiles:
        few = max(column.distinct or 1000 for column in filled) <= (200 if filled[0].kind == TEXT else _MOST_BARS)
        shares = (_by_value if few and all(column.frequent for column in filled) else _by_range)(
            filled, private=private
        )
    else:
        shares = {c.kind: [float(bool(one and one.kind == c.kind)) for one in (before, now)] for c in filled}
    known = [column.known / column.values if column else 0 for column in (before, now)]
    found = [Bar(label, round(a * known[0], 4), round(b * known[1], 4)) for label, (a, b) in shares.items()]
    found.append(Bar("missing", round(1 - known[0], 4), round(1 - known[1], 4)))
    return [bar for bar in found if max(bar.before, bar.now) > 0]
