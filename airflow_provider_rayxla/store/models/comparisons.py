"""The checks of a promotion that compare two models' numbers, and allow for their noise. Pure functions."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.evidence import Comparison, Evidence, Measurement
from airflow_provider_rayxla.store.models.intervals import estimate

_NOT_ASKED = "confidence=None compares the bare numbers"
_TOO_FEW = "it could be measured on too few parts of the rows"


@dataclass(frozen=True)
class Pair:
    """The candidate's and the champion's evidence, on the same rows. `modes` has each metric's direction."""

    ours: Evidence
    theirs: Evidence
    modes: Mapping[str, str]

    def compare(
        self, rule: str, metric: str, required: float, risk: float | None, ours: Measurement, theirs: Measurement
    ) -> Comparison:
        """A comparison that is decided by the bare numbers, with the bounds for `risk` beside them."""
        new, old, sign = ours.metrics.get(metric), theirs.metrics.get(metric), 1 if self.modes[metric] == "max" else -1
        gain = None if new is None or old is None else round(sign * (new - old), 12)
        # A champion's value that is not a number is no obstacle.
        passed = old is None or (gain is not None and gain >= required)
        bare = Comparison(rule, metric, passed, new, old, gain, required, slice=ours.slice, rows=ours.rows or None)
        if gain is None:
            return replace(bare, note="The champion's value is not a number." if passed else None)
        if risk is None or (found := estimate(metric, ours, theirs)) is None:
            reason = _NOT_ASKED if risk is None else self.ours.no_intervals or self.theirs.no_intervals or _TOO_FEW
            return replace(bare, note=f"There is no interval: {reason}.")
        return replace(bare, interval=[gain - found.margin(risk), gain + found.margin(risk)], confidence=1 - risk)


def improvement(pair: Pair, metric: str, required: float, risk: float | None) -> Comparison:
    """Passes if the gain is surely large enough. A tie is no gain."""
    ours = pair.ours.overall
    found = pair.compare("min_improvement", metric, required, risk, ours, pair.theirs.overall)
    if found.gain is None:
        return found
    # One row, or one group of rows, shows nothing about the others.
    sure = found.interval[0] if found.interval else -math.inf if risk and ours.units == 1 else found.gain
    found = replace(found, passed=sure >= required and not sure == required == 0)
    if found.passed or found.gain is None or not found.interval or found.gain <= required:
        return found
    # The margin shrinks with the square root of the number of rows.
    rows = ours.rows * ((found.gain - sure) / (found.gain - required)) ** 2
    return replace(found, rows_needed=max(ours.rows + 1, int(float(f"{rows:.2g}"))))


def _paired_slices(pair: Pair, metrics: Iterable[str]) -> list[tuple[Measurement, Measurement]]:
    """Each slice of the candidate with the champion's. It refuses slices of which a guard could learn nothing."""
    ours, theirs = ({(one.column, one.value): one for one in found.slices} for found in (pair.ours, pair.theirs))
    for key, one in {**ours, **theirs}.items():
        if key not in ours or key not in theirs or ours[key].rows != theirs[key].rows:
            raise ConfigurationError(
                f"The slice {one.slice} has other rows for the candidate than for the champion, as when each has its "
                "own codes for a prepared column. Slice by a raw column."
            )
    for metric in metrics:
        if ours and all(one.metrics.get(metric) is None for one in (*ours.values(), *theirs.values())):
            raise ConfigurationError(f"{metric} cannot be a guard, since it is not a number in any slice.")
    return [(one, theirs[key]) for key, one in ours.items()]


def guards(pair: Pair, allowed: Mapping[str, float], risk: float | None) -> Iterator[Comparison]:
    """Each fails only if the candidate is surely worse than allowed.

    The risk of a false alarm is for all of them together. The slices share one half of it, however many they are.
    """
    slices = _paired_slices(pair, allowed) if allowed else []
    has_intervals = risk and not (pair.ours.no_intervals or pair.theirs.no_intervals)
    for parts in filter(None, ([(pair.ours.overall, pair.theirs.overall)], slices)):
        share = risk and risk / (2 if slices else 1) / len(parts) / max(len(allowed), 1)
        for metric, loss in allowed.items():
            for ours, other in parts:
                found = pair.compare("guard", metric, -loss, share, ours, other)
                if found.interval:
                    found = replace(found, passed=found.interval[1] >= -loss)
                elif has_intervals and ours.slice and found.gain is not None:
                    found = replace(found, passed=True, note="The slice is too small to judge.")
                yield found


def percent(confidence: float | None) -> str:
    return f"{100 * (confidence or 0):.6g}%"


def why_failed(failed: Comparison) -> str:
    """The reason for a rejection, as the end of a sentence."""
    gain, required = failed.gain or 0, failed.required
    if failed.rule == "threshold":
        return f"it does not pass the threshold of {failed.against:g}"
    if failed.rule == "guard":
        what = f"its {failed.metric}" + (f" where {failed.slice} ({failed.rows:,} rows)" if failed.slice else "")
        if failed.gain is None:
            return f"{what} is not a number, and the champion's is"
        surely = f", and surely by {-failed.interval[1]:.3g}" if failed.interval else ""
        return f"{what} is worse by {-gain:.3g}{surely}, where the guard allows {-required:g}"
    if gain < required or gain == required == 0:
        if required < 0:
            return f"it is worse by more than {-required:g}"
        return f"it is not better by {required:g}" if required else "it is not better"
    if not failed.interval:
        return "one row, or one group of resample_by, cannot show that it is better"
    rows = failed.rows_needed
    needed = f". About {rows:,} rows would show such a gain, and there were {failed.rows:,}" if rows else ""
    return (
        f"its gain of {gain:.3g} may be luck. With {percent(failed.confidence)} confidence it is only at least "
        f"{failed.interval[0]:.3g}, and it must exceed {required:g}{needed}"
    )


def most_telling(comparisons: list[Comparison], slices: int) -> list[Comparison]:
    """All that are of all rows, and so many of the slices: those that failed or came nearest to it."""

    def room(one: Comparison) -> tuple[bool, float]:
        if not one.interval:
            return one.passed, math.inf
        return one.passed, (one.interval[1] - one.required) / ((one.interval[1] - one.interval[0]) or 1e-12)

    of_slices = sorted((one for one in comparisons if one.slice), key=room)
    return [one for one in comparisons if not one.slice] + of_slices[:slices]
