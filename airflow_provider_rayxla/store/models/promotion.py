"""Promote or reject. Pure functions over an alias's history."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from airflow_provider_rayxla.protocol.errors import ConfigurationError, RejectedError
from airflow_provider_rayxla.protocol.evidence import Comparison
from airflow_provider_rayxla.store.models import comparisons, directions
from airflow_provider_rayxla.store.models.aliases import Version
from airflow_provider_rayxla.store.models.intervals import are_paired
from airflow_provider_rayxla.store.models.measured import (
    Measured,
    as_promoted,
    check_comparable,
    check_logged,
    evidence_of,
)
from airflow_provider_rayxla.store.models.rollback import rolled_back


@dataclass(frozen=True)
class Rules:
    metric: str
    metric_mode: str | None = None
    min_improvement: float = 0
    threshold: float | None = None
    allow_older: bool = False
    release_hold: bool = False
    allow_seen_rows: bool = False
    confidence: float | None = 0.95
    # By how much each of these metrics may be worse, and the directions that the task gives for them.
    guards: dict[str, float] = field(default_factory=dict)
    guard_modes: dict[str, str] = field(default_factory=dict)
    # How many candidates there were to choose from.
    candidates: int = 1

    def gain(self, new: float, old: float) -> float:
        return {"max": new - old, "min": old - new}[str(self.metric_mode)]


def _direction(metric: str, history: Sequence[Version], models: dict[str, Measured]) -> str:
    known = {
        f"{source} for {who}": mode
        for who, one in models.items()
        for source, mode in one.directions.get(metric, {}).items()
    }
    for entry in reversed(history):
        if entry.metric == metric and (entry.direction_known or entry.metric_mode == "max"):
            known[f"the promotion of version {entry.version}"] = entry.metric_mode
            break
    return directions.settle(metric, known)


def _with_direction(rules: Rules, history: Sequence[Version], models: dict[str, Measured]) -> Rules:
    mode = rules.metric_mode or _direction(rules.metric, history, models)
    given = {**rules.guard_modes, rules.metric: mode}
    of_guards = {name: given.get(name) or _direction(name, history, models) for name in rules.guards}
    return replace(rules, metric_mode=mode, guard_modes=of_guards)


def _check_unseen(who: str, measured: Measured, rules: Rules) -> None:
    if measured.seen_rows and not rules.allow_seen_rows:
        raise ConfigurationError(
            f"The {rules.metric} of {who} cannot decide, as it may be too good. {measured.seen_rows} "
            "Evaluate on rows that neither model was trained on, such as newer files, or pass allow_seen_rows=True."
        )


def _check_not_of_training(who: str, measured: Measured, rules: Rules) -> None:
    if measured.scoring and rules.metric in measured.scoring.of_training:
        _check_unseen(who, replace(measured, seen_rows="It was logged in training, not in validation."), rules)


def ranked(candidates: Sequence[Measured], rules: Rules, history: Sequence[Version] = ()) -> list[Measured]:
    """The best first. Those whose metric is not a number come last."""
    if not candidates:
        raise RejectedError("There is no candidate: the list is empty.")
    if len(candidates) == 1:
        return list(candidates)
    named = {f"candidate {number}": one for number, one in enumerate(candidates, 1)}
    for who, one in named.items():
        check_logged(who, one, rules.metric)
        _check_unseen(who, one, rules)
        _check_not_of_training(who, one, rules)
    for who, one in list(named.items())[1:]:
        check_comparable({"candidate 1": candidates[0], who: one}, rules.metric)
    rules = _with_direction(rules, history, named)
    values = ((one, one.value(rules.metric)) for one in candidates)
    gains = [(one, -math.inf if value is None else rules.gain(value, 0)) for one, value in values]
    return [one for one, _ in sorted(gains, key=lambda pair: -pair[1])]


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
    """Why the candidate is rejected, whatever its score is."""
    value = candidate.value(rules.metric)
    if value is None:
        return f"its {rules.metric} is not a number"
    if objection := _objection(history, candidate, rules):
        return objection
    _check_unseen("the candidate", candidate, rules)
    # A first model with no threshold is judged by no score, so it needs no validation.
    if history or rules.threshold is not None:
        _check_not_of_training("the candidate", candidate, rules)
    return None


def _champions_score(champion: Version, rival: Measured, candidate: Measured, rules: Rules) -> float | None:
    """The champion's score, after checking that it is comparable with the candidate's.

    A score that is not a number is returned as None if there is a threshold to judge the candidate by, and is otherwise
    an error.
    """
    check_comparable({"the candidate": candidate, "the champion": rival}, rules.metric)
    _check_unseen("the champion", rival, rules)
    _check_not_of_training("the champion", rival, rules)
    if rival.value(rules.metric) is None and rules.threshold is None:
        raise ConfigurationError(
            f"The {rules.metric} of the champion (version {champion.version}) is not a number on {rival.data}, so it "
            "says nothing of the candidate. Give a threshold, and a candidate that passes it replaces this champion."
        )
    return rival.value(rules.metric)


def _against_champion(candidate: Measured, rival: Measured, rules: Rules) -> list[Comparison]:
    ours, theirs = evidence_of(candidate), evidence_of(rival)
    for metric in rules.guards:
        check_logged("the champion", rival, metric)
        check_comparable({"the candidate": candidate, "the champion": rival}, metric)
    differing = ["slice_by"] if rules.guards and ours.slice_by != theirs.slice_by else []
    if rules.confidence and ours.overall.block_rows and theirs.overall.block_rows:
        is_paired = ours.resample_by == theirs.resample_by and are_paired(ours.overall, theirs.overall)
        differing += [] if is_paired else ["resample_by"]
    if differing:
        raise ConfigurationError(
            f"The candidate and the champion were evaluated with different {differing[0]}. Evaluate both with the "
            "same, as one evaluation with the alias as its baseline does."
        )
    pair = comparisons.Pair(ours, theirs, {**rules.guard_modes, rules.metric: str(rules.metric_mode)})
    risk = rules.confidence and 1 - rules.confidence
    # Among several candidates that are no better, each is one more chance to look so.
    main = comparisons.improvement(pair, rules.metric, rules.min_improvement, risk and risk / rules.candidates)
    return [main, *comparisons.guards(pair, rules.guards, risk)]


def _against_threshold(candidate: Measured, rules: Rules) -> list[Comparison]:
    value = candidate.value(rules.metric)
    if value is None or rules.threshold is None:
        return []
    gain = rules.gain(value, rules.threshold)
    return [Comparison("threshold", rules.metric, gain >= 0, value, rules.threshold, gain, 0)]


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


def _in_words(metric: str, value: float | None, other: float | None, *, has_champion: bool) -> str:
    own = f"no finite {metric}" if value is None else f"{metric} {value:.6g}"
    if other is None:
        return own if has_champion else f"{own} against no champion"
    return f"{own} against the champion's {other:.6g}"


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
        check_logged(who, one, metric)
    for name in rules.guards:
        check_logged("the candidate", candidate, name)
    rules = _with_direction(rules, history, models)
    objection = _own_objection(history, candidate, rules)
    checks, other = [] if objection else _against_threshold(candidate, rules), None
    try:
        if champion:
            rival = rival or _as_recorded(champion, recall(champion), candidate, metric, stale=baseline is not None)
            other = _champions_score(champion, rival, candidate, rules)
            checks += [] if objection else _against_champion(candidate, rival, rules)
    except ConfigurationError:
        # A candidate that is rejected anyway needs no comparison.
        if objection is None and all(check.passed for check in checks):
            raise
    numbers = _in_words(metric, value, other, has_champion=champion is not None)
    failed = [check for check in comparisons.most_telling(checks, 1) if not check.passed]
    if objection or failed:
        reason = objection or comparisons.why_failed(failed[0])
        doubts = "".join(f" {warning}" for warning in warnings(candidate, rival))
        rejection = RejectedError(f"Rejected {candidate.checkpoint_uri} with {numbers}: {reason}.{doubts}")
        rejection.comparisons = checks
        raise rejection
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
        report_uri=candidate.report_uri,
        comparisons=checks,
    )
    return entry, numbers


def choose(
    history: Sequence[Version],
    candidates: Sequence[Measured],
    baseline: Measured | None,
    rules: Rules,
    recall: Callable[[Version], Measured] = as_promoted,
) -> tuple[Measured, Version, str]:
    """Promote the first of the `ranked` candidates that no guard stops. Raises the first one's rejection otherwise."""
    champion, rejections = history[-1].checkpoint_uri if history else None, []
    for candidate in candidates:
        scores = [one for one in (baseline, candidate.baseline) if one]
        rival = next((one for one in scores if one.checkpoint_uri == champion), scores[0] if scores else None)
        try:
            return candidate, *promote(history, candidate, rival, replace(rules, candidates=len(candidates)), recall)
        except RejectedError as rejection:
            rejections.append(rejection)
            if {check.rule for check in rejection.comparisons if not check.passed} != {"guard"}:
                break
    raise rejections[0]
