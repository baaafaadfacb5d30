"""Confidence intervals from the values that a metric has on random blocks of the rows. Plain Python, for Airflow.

This is the method of random groups: the metric's standard error is that of the mean of the blocks' values.
"""

import math
from dataclasses import dataclass
from functools import cache

from airflow_provider_rayxla.protocol.evidence import Measurement


def _t_tail(t: float, freedom: int) -> float:
    """The chance that Student's t exceeds `t`. For whole degrees of freedom this is a finite series."""
    angle, is_odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    term, series = math.cos(angle) if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = 2 / math.pi * (angle + math.sin(angle) * series) if is_odd else math.sin(angle) * series
    return (1 - within) / 2


@cache
def t_quantile(risk: float, freedom: int) -> float:
    """The value that Student's t exceeds with the chance `risk`, which is at most one half."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_tail(math.tan(middle), freedom) > risk else (low, middle)
    return math.tan(low)


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float
    degrees_of_freedom: int

    def margin(self, risk: float) -> float:
        """The true value lies further than this to one side only with the chance `risk`."""
        return t_quantile(risk, self.degrees_of_freedom) * self.standard_error

    def interval(self, risk: float) -> list[float]:
        return [self.value - self.margin(risk), self.value + self.margin(risk)]


def _block_values(measurement: Measurement, metric: str, whole: float) -> list[float | None]:
    """The blocks' values. Those of a total, such as a count of errors, are scaled up to all rows."""
    values = measurement.blocks.get(metric) or [None] * len(measurement.block_rows)
    if whole and None not in values and math.isclose(math.fsum(filter(None, values)), whole, rel_tol=1e-4):
        rows = sum(measurement.block_rows)
        return [(value or 0) * rows / own for value, own in zip(values, measurement.block_rows, strict=True)]
    return list(values)


def _degrees_of_freedom(shares: list[float]) -> int:
    """One less than the blocks, or fewer where large groups make some blocks much larger (after Satterthwaite)."""
    # A block's part of the variance grows with its rows if they are independent, and with their square if all alike.
    parts = [share**1.5 for share in shares]
    return max(round(sum(parts) ** 2 / sum(part**2 for part in parts)) - 1, 1)


def _common_shrinkage(wholes: list[float], means: list[float]) -> float:
    """By what factor the blocks understate both models, as they do an average over more classes than they hold."""
    first, second = (whole / (mean or math.inf) for whole, mean in zip(wholes, means, strict=True))
    return max((first + second) / 2, 1) if math.isclose(first, second, rel_tol=0.1) else 1


def are_paired(one: Measurement, other: Measurement) -> bool:
    return (one.units, len(one.block_rows)) == (other.units, len(other.block_rows))


def estimate(metric: str, ours: Measurement, theirs: Measurement | None = None) -> Estimate | None:
    """A metric, or how much higher it is for `ours` than for `theirs`. None if fewer than two blocks have it."""
    models = [ours, theirs] if theirs else [ours]
    wholes = [whole for one in models if (whole := one.metrics.get(metric)) is not None]
    if len(wholes) < len(models) or (theirs and not are_paired(ours, theirs)):
        return None
    columns = [_block_values(one, metric, whole) for one, whole in zip(models, wholes, strict=True)]
    blocks = [
        (rows, [value or 0 for value in values])
        for rows, *values in zip(ours.block_rows, *columns, strict=True)
        if None not in values
    ]

    def means(some: list[tuple[int, list[float]]]) -> list[float]:
        total = sum(rows for rows, _ in some)
        return [math.fsum(rows * values[index] for rows, values in some) / total for index in range(len(models))]

    def signed(values: list[float]) -> float:
        return values[0] - sum(values[1:])

    # torchmetrics gives 0 where a metric is undefined, as AUROC is for a block without a positive. Such blocks are
    # left out if the others then agree better with the value on all rows.
    choices = [some for some in (blocks, [block for block in blocks if any(block[1])]) if len(some) > 1]
    if not choices:
        return None
    used = min(choices, key=lambda some: math.dist(means(some), wholes))
    total = sum(rows for rows, _ in used)
    shares, mean = [rows / total for rows, _ in used], signed(means(used))
    variance = math.fsum(
        (share * (signed(own) - mean)) ** 2 / (1 - share) for share, (_, own) in zip(shares, used, strict=True)
    )
    # For a mean, the blocks add up to the whole exactly. Where they are too small to stand for it, as they are for a
    # maximum, the gap widens the interval.
    factor = _common_shrinkage(wholes, means(used)) if theirs else 1
    variance = factor**2 * variance + (signed(wholes) - factor * mean) ** 2
    if theirs and 4 * sum(signed(own) == 0 for _, own in used) >= len(used):
        # Hardly a row differs. Even if none of n does, 3 in n may (the rule of three), each by the metric's whole size.
        variance += 3 * (max(1, *map(abs, wholes)) / (ours.units or total)) ** 2
    return Estimate(signed(wholes), math.sqrt(variance), _degrees_of_freedom(shares))
