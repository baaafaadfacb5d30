"""Promote or reject, and where to roll back to. Pure functions over an alias's history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from airflow_provider_rayxla.protocol.errors import ConfigurationError, RejectedError, did_you_mean
from airflow_provider_rayxla.store.models.aliases import Version


@dataclass(frozen=True)
class Measured:
    """A checkpoint's metrics, and where they were measured."""

    checkpoint_uri: str
    metrics: dict[str, float | None]
    dataset_uri: str | None
    split: str | None
    logical_date: str | None = None
    datamodule: str | None = None
    warning: str | None = None
    job_id: str | None = None

    @property
    def data(self) -> str:
        return f"split {self.split!r} of {self.dataset_uri or self.datamodule or 'a DataModule'}"

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Rules:
    metric: str
    metric_mode: str = "min"
    min_improvement: float = 0
    threshold: float | None = None
    allow_older: bool = False
    release_hold: bool = False

    def gain(self, new: float, old: float) -> float:
        return new - old if self.metric_mode == "max" else old - new


def best_of(candidates: Sequence[Measured], rules: Rules) -> Measured:
    if not candidates:
        raise RejectedError("There is no candidate: the list is empty.")
    if len(places := {candidate.data for candidate in candidates}) > 1:
        raise ConfigurationError(
            f"The candidates were measured on different data: {'; '.join(sorted(places))}. Use one dataset and split."
        )
    scored = [candidate for candidate in candidates if candidate.value(rules.metric) is not None]
    return max(scored, key=lambda one: rules.gain(one.value(rules.metric) or 0, 0), default=candidates[0])


def rolled_back(history: Sequence[Version]) -> set[str]:
    """The checkpoints that a rollback took out of use, and that no later one returned to."""
    found: set[str] = set()
    for entry in history:
        if entry.action == "rollback" and entry.previous_checkpoint_uri:
            found = (found | {entry.previous_checkpoint_uri}) - {entry.checkpoint_uri}
    return found


def _objection(history: Sequence[Version], candidate: Measured, rules: Rules) -> str | None:
    champion = history[-1] if history else None
    if champion and champion.hold and not rules.release_hold:
        return f"the alias is on hold since version {champion.version}. Pass release_hold=True to promote again"
    if candidate.checkpoint_uri in rolled_back(history):
        return "this checkpoint was rolled back"
    if champion and champion.checkpoint_uri == candidate.checkpoint_uri:
        return "this checkpoint is the champion already"
    if champion and champion.logical_date and candidate.logical_date and not rules.allow_older:
        own, other = (datetime.fromisoformat(date) for date in (candidate.logical_date, champion.logical_date))
        if own < other:
            return f"it was trained for {own}, before the champion's {other}. Pass allow_older=True to permit that"
    return None


def _champions_value(champion: Version, candidate: Measured, baseline: Measured | None, metric: str) -> float | None:
    """The champion's metric on the candidate's data. None if it is not a number there."""
    if baseline and baseline.checkpoint_uri == champion.checkpoint_uri:
        if baseline.data != candidate.data:
            raise ConfigurationError(
                f"The baseline was measured on {baseline.data}, the candidate on {candidate.data}. "
                "Evaluate both on the same dataset and split."
            )
        if metric not in baseline.metrics:
            raise ConfigurationError(f"The baseline has no metric {metric!r}, only {sorted(baseline.metrics)}.")
        return baseline.value(metric)
    recorded = Measured(champion.checkpoint_uri, champion.metrics, champion.dataset_uri, champion.split)
    if champion.dataset_uri and recorded.data == candidate.data and metric in recorded.metrics:
        return recorded.value(metric)
    stale = "Another run has changed the champion since the baseline was measured. " if baseline else ""
    raise ConfigurationError(
        f"{stale}The champion (version {champion.version}) has no {metric} on {candidate.data}, so the two cannot be "
        "compared. Evaluate the alias on that dataset and split, and pass the result as baseline."
    )


def warnings(candidate: Measured, baseline: Measured | None) -> list[str]:
    """Those of the evaluations. A score on rows that a model has seen is too good."""
    pairs = (("candidate", candidate), ("champion", baseline))
    return [f"The {who}'s score may be too good. {one.warning}" for who, one in pairs if one and one.warning]


def promote(
    history: Sequence[Version], candidate: Measured, baseline: Measured | None, rules: Rules
) -> tuple[Version, str]:
    """The next entry and the comparison in words, or `RejectedError` with both numbers."""
    champion, metric, value = history[-1] if history else None, rules.metric, candidate.value(rules.metric)
    if value is None:
        objection: str | None = (
            f"its {metric} is missing or not a number.{did_you_mean(metric, set(candidate.metrics) - {metric})}"
        )
    elif rules.threshold is not None and rules.gain(value, rules.threshold) < 0:
        objection = f"it does not pass the threshold of {rules.threshold:g}"
    else:
        objection = _objection(history, candidate, rules)
    try:
        other = _champions_value(champion, candidate, baseline, metric) if champion else None
    except ConfigurationError:
        if objection is None:
            raise
        other = None
    shown = ["none" if number is None else f"{number:.6g}" for number in (value, other)]
    numbers = f"{metric} {shown[0]} against " + (f"the champion's {shown[1]}" if champion else "no champion")
    if objection is None and value is not None and other is not None:
        gain = round(rules.gain(value, other), 12)
        if gain < rules.min_improvement or gain == rules.min_improvement == 0:
            objection = "it is not better" + f" by {rules.min_improvement:g}" * bool(rules.min_improvement)
    if objection:
        doubts = "".join(f" {warning}" for warning in warnings(candidate, baseline))
        raise RejectedError(f"Rejected {candidate.checkpoint_uri} with {numbers}: {objection.rstrip('.')}.{doubts}")
    entry = Version(
        version=len(history) + 1,
        action="promote",
        checkpoint_uri=candidate.checkpoint_uri,
        previous_checkpoint_uri=champion.checkpoint_uri if champion else None,
        metric=metric,
        metric_mode=rules.metric_mode,
        metrics=candidate.metrics,
        dataset_uri=candidate.dataset_uri,
        split=candidate.split,
        logical_date=candidate.logical_date,
        parent=champion.version if champion else None,
    )
    return entry, numbers


def roll_back(history: Sequence[Version], to_version: int | None, *, hold: bool) -> Version:
    """The next entry. Without a version, each rollback goes one champion further back, never to a rolled-back one."""
    if not history:
        raise ConfigurationError("Nothing was ever promoted to this alias, so there is nothing to roll back.")
    champion = history[-1]
    if to_version is None:
        to_version, refused = champion.parent, {*rolled_back(history), champion.checkpoint_uri}
        while to_version is not None and history[to_version - 1].checkpoint_uri in refused:
            to_version = history[to_version - 1].parent
        if to_version is None:
            raise ConfigurationError(f"There is no champion before version {champion.version} to return to.")
    if to_version > len(history):
        raise ConfigurationError(f"to_version is {to_version}, but the alias has versions 1 to {len(history)}.")
    return replace(
        history[to_version - 1],
        version=len(history) + 1,
        action="rollback",
        previous_checkpoint_uri=champion.checkpoint_uri,
        hold=hold or champion.hold,
        returned_to=to_version,
    )
