"""Promote or reject, and where to roll back to. Pure functions over an alias's history."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from airflow_provider_rayxla.protocol.errors import ConfigurationError, RejectedError, did_you_mean, name_some
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.store.models import directions
from airflow_provider_rayxla.store.models.aliases import Version


@dataclass(frozen=True)
class Measured:
    """A checkpoint's metrics, and where and how they were measured."""

    checkpoint_uri: str
    metrics: dict[str, float | None]
    dataset_uri: str | None
    split: str | None
    logical_date: str | None = None
    datamodule: str | None = None
    # If the model was trained on some of these rows, this explains why.
    seen_rows: str | None = None
    job_id: str | None = None
    # None if an earlier release measured the metrics.
    scoring: Scoring | None = None
    # Whether "min" or "max" of the deciding metric is better, by each source in training and evaluation that says so.
    direction: dict[str, str] = field(default_factory=dict)
    # For metrics without `scoring`: training's batch size and number of workers, from which earlier releases took the
    # batches for evaluation. It is not set if the batches are known to have been different.
    training_batches: str | None = None

    @property
    def data(self) -> str:
        return f"split {self.split!r} of {self.dataset_uri or self.datamodule or 'a DataModule'}"

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Rules:
    metric: str
    metric_mode: str | None = None
    min_improvement: float = 0
    threshold: float | None = None
    allow_older: bool = False
    release_hold: bool = False
    allow_seen_rows: bool = False

    def gain(self, new: float, old: float) -> float:
        return {"max": new - old, "min": old - new}[str(self.metric_mode)]


def _with_direction(rules: Rules, history: Sequence[Version], models: dict[str, Measured]) -> Rules:
    if rules.metric_mode:
        return rules
    known = {f"{source} for {who}": mode for who, one in models.items() for source, mode in one.direction.items()}
    for entry in reversed(history):
        if entry.metric == rules.metric and (entry.direction_known or entry.metric_mode == "max"):
            known[f"the promotion of version {entry.version}"] = entry.metric_mode
            break
    return replace(rules, metric_mode=directions.settle(rules.metric, known))


def _check_logged(who: str, measured: Measured, metric: str) -> None:
    if metric not in measured.metrics:
        logged = name_some(map(repr, sorted(measured.metrics)), 50) or "none"
        raise ConfigurationError(
            f"There is no metric {metric!r} for {who}, {measured.checkpoint_uri}. Its metrics are: {logged}."
            f"{did_you_mean(metric, measured.metrics)} Set metric to one of them, or log it. "
            "On every split, evaluation runs test_step if the model has one."
        )


def _check_unseen(who: str, measured: Measured, rules: Rules) -> None:
    if measured.seen_rows and not rules.allow_seen_rows:
        raise ConfigurationError(
            f"The {rules.metric} of {who} cannot decide, as it may be too good. {measured.seen_rows} "
            "Evaluate on rows that neither model was trained on, such as newer files, or pass allow_seen_rows=True."
        )


def _check_not_of_training(who: str, measured: Measured, rules: Rules) -> None:
    if measured.scoring and rules.metric in measured.scoring.of_training:
        _check_unseen(who, replace(measured, seen_rows="It was logged in training, not in validation."), rules)


def _check_comparable(models: dict[str, Measured], metric: str) -> None:
    """Two scores must come from the same rows. A value that is logged for each batch also needs the same batches."""
    (who, one), (whom, other) = models.items()
    ours, theirs = (model.scoring.batches if model.scoring else None for model in (one, other))
    has_checksums = ours and theirs and ours.checksum and theirs.checksum
    if one.split != other.split or (one.data != other.data and not has_checksums):
        raise ConfigurationError(
            f"The scores were measured on different data: {who} on {one.data}, and {whom} on {other.data}. "
            "Evaluate both on the same dataset and split."
        )
    way_out = (
        "Evaluate both with RayXLAEvaluateOperator, with the same global_batch_size, and pass those results "
        "as candidate and baseline."
    )
    if ours is None or theirs is None:
        if one.training_batches != other.training_batches:
            raise ConfigurationError(
                f"The {metric} of {who} and of {whom} may come from different batches: an earlier release, which "
                f"chose them by each model's training, measured {who if ours is None else whom}. {way_out}"
            )
        return
    found = f"{who} had {ours}, and {whom} had {theirs}"
    if ours.rows != theirs.rows:
        raise ConfigurationError(
            f"The scores were measured on different rows: {found}. {way_out} If the models' transforms drop "
            "different rows, evaluate on a source from which neither drops any."
        )
    exact = all(model.scoring and metric in model.scoring.batch_independent for model in (one, other))
    if replace(ours, checksum=None) != replace(theirs, checksum=None) and (has_checksums or not exact):
        raise ConfigurationError(f"The {metric} was measured on different batches: {found}. {way_out}")
    if ours.checksum != theirs.checksum:
        raise ConfigurationError(
            f"The scores were measured on different data: the loaders of {who} and of {whom} gave other tensors. "
            "Evaluate both with the same datamodule, or on a dataset, from which each model prepares its own input."
        )


def best_of(candidates: Sequence[Measured], rules: Rules, history: Sequence[Version] = ()) -> Measured:
    if not candidates:
        raise RejectedError("There is no candidate: the list is empty.")
    if len(candidates) == 1:
        return candidates[0]
    named = {f"candidate {number}": one for number, one in enumerate(candidates, 1)}
    for who, one in named.items():
        _check_logged(who, one, rules.metric)
        _check_unseen(who, one, rules)
        _check_not_of_training(who, one, rules)
    for who, one in list(named.items())[1:]:
        _check_comparable({"candidate 1": candidates[0], who: one}, rules.metric)
    rules = _with_direction(rules, history, named)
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


def _own_objection(history: Sequence[Version], candidate: Measured, rules: Rules) -> str | None:
    """Why the candidate is rejected, whatever the champion's score is."""
    value = candidate.value(rules.metric)
    if value is None:
        return f"its {rules.metric} is not a number"
    if objection := _objection(history, candidate, rules):
        return objection
    _check_unseen("the candidate", candidate, rules)
    # A first model with no threshold is judged by no score, so it needs no validation.
    if history or rules.threshold is not None:
        _check_not_of_training("the candidate", candidate, rules)
    if rules.threshold is not None and rules.gain(value, rules.threshold) < 0:
        return f"it does not pass the threshold of {rules.threshold:g}"
    return None


def as_promoted(champion: Version) -> Measured:
    """What an alias's version itself says of the champion's score."""
    measured = Measured(champion.checkpoint_uri, champion.metrics, champion.dataset_uri, champion.split)
    return replace(measured, seen_rows=champion.seen_rows, scoring=champion.scoring)


def _champions_score(champion: Version, rival: Measured, candidate: Measured, rules: Rules) -> float | None:
    """The champion's score, after checking that it is comparable with the candidate's.

    A score that is not a number is returned as None if there is a threshold to judge the candidate by, and is otherwise
    an error.
    """
    _check_comparable({"the candidate": candidate, "the champion": rival}, rules.metric)
    _check_unseen("the champion", rival, rules)
    _check_not_of_training("the champion", rival, rules)
    if rival.value(rules.metric) is None and rules.threshold is None:
        raise ConfigurationError(
            f"The {rules.metric} of the champion (version {champion.version}) is not a number on {rival.data}, so it "
            "says nothing of the candidate. Give a threshold, and a candidate that passes it replaces this champion."
        )
    return rival.value(rules.metric)


def _as_recorded(champion: Version, recorded: Measured, candidate: Measured, metric: str, *, stale: bool) -> Measured:
    if champion.dataset_uri and recorded.data == candidate.data and metric in recorded.metrics:
        return recorded
    changed = "Another run has changed the champion since the baseline was measured. " if stale else ""
    raise ConfigurationError(
        f"{changed}The champion (version {champion.version}) has no {metric} on {candidate.data}, so the two cannot "
        "be compared. Evaluate the alias on that dataset and split, and pass the result as baseline."
    )


def warnings(candidate: Measured, baseline: Measured | None) -> list[str]:
    """A warning for each model that was scored on rows that it was trained on, which `allow_seen_rows` permits."""
    pairs = (("candidate", candidate), ("champion", baseline))
    return [f"The {who}'s score may be too good. {one.seen_rows}" for who, one in pairs if one and one.seen_rows]


def promote(
    history: Sequence[Version],
    candidate: Measured,
    baseline: Measured | None,
    rules: Rules,
    recall: Callable[[Version], Measured] = as_promoted,
) -> tuple[Version, str]:
    """Return the next entry and a description of the comparison, or raise `RejectedError` with both scores.

    `recall` gives the score that the champion was promoted with. It is used unless `baseline` is a score of the
    champion.
    """
    champion, metric, value = history[-1] if history else None, rules.metric, candidate.value(rules.metric)
    rival = baseline if champion and baseline and baseline.checkpoint_uri == champion.checkpoint_uri else None
    models = {"the candidate": candidate, **({"the baseline": rival} if rival else {})}
    for who, one in models.items():
        _check_logged(who, one, metric)
    rules = _with_direction(rules, history, models)
    objection = _own_objection(history, candidate, rules)
    other = None
    try:
        if champion:
            rival = rival or _as_recorded(champion, recall(champion), candidate, metric, stale=baseline is not None)
            other = _champions_score(champion, rival, candidate, rules)
    except ConfigurationError:
        # A candidate that is rejected anyway needs no comparison.
        if objection is None:
            raise
    shown = ["none" if number is None else f"{number:.6g}" for number in (value, other)]
    numbers = f"{metric} {shown[0]} against " + (f"the champion's {shown[1]}" if champion else "no champion")
    if objection is None and value is not None and other is not None:
        gain = round(rules.gain(value, other), 12)
        if gain < rules.min_improvement or gain == rules.min_improvement == 0:
            objection = (
                f"it is not better by {rules.min_improvement:g}" if rules.min_improvement else "it is not better"
            )
    if objection:
        doubts = "".join(f" {warning}" for warning in warnings(candidate, rival))
        raise RejectedError(f"Rejected {candidate.checkpoint_uri} with {numbers}: {objection}.{doubts}")
    entry = Version(
        version=len(history) + 1,
        action="promote",
        checkpoint_uri=candidate.checkpoint_uri,
        previous_checkpoint_uri=champion.checkpoint_uri if champion else None,
        metric=metric,
        metric_mode=str(rules.metric_mode),
        metrics=candidate.metrics,
        dataset_uri=candidate.dataset_uri,
        split=candidate.split,
        logical_date=candidate.logical_date,
        parent=champion.version if champion else None,
        scoring=candidate.scoring,
        seen_rows=candidate.seen_rows,
        direction_known=True,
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
