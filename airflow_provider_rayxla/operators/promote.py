"""Moving an alias: promotion and rollback."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import AssetAlias
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_rayxla.assets import model_asset, snapshot_asset
from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.links.mlflow import MlflowLink
from airflow_provider_rayxla.operators.mlflow import UsesMlflow
from airflow_provider_rayxla.operators.store_base import BaseStoreOperator
from airflow_provider_rayxla.planning.arguments import (
    Arguments,
    as_bool,
    as_choice,
    as_int,
    as_text,
    literal,
    unset,
)
from airflow_provider_rayxla.protocol.codec import Json, digest, to_json
from airflow_provider_rayxla.protocol.errors import MlflowError, RayXLAError, RejectedError

if TYPE_CHECKING:
    from airflow_provider_rayxla.protocol.evidence import Comparison
    from airflow_provider_rayxla.store.models.aliases import Alias, Version
    from airflow_provider_rayxla.store.models.measured import Measured

# Outlets are fixed when a DAG is parsed, and model_name may be a template. An asset alias names the asset at run time.
_OUTLET = AssetAlias("rayxla-models")
_SNAPSHOT_OUTLET = AssetAlias("rayxla-snapshots")
_TOKEN_KEY = "rayxla_alias_token"
_COMPARISON_KEY = "rayxla_comparison"
_MOVE_KEY = "rayxla_move"
_DECISION_KEY = "rayxla_decision"
_MOST_SLICE_COMPARISONS = 40


class BaseAliasOperator(UsesMlflow, BaseStoreOperator):
    """Moves an alias, and announces its new version with an asset event.

    :param model_name: The `delay` in `delay@production`.
    :param alias: The `production` in `delay@production`.
    """

    template_fields: Sequence[str] = ("model_name", "alias", "mlflow_conn_id", *BaseStoreOperator.template_fields)
    operator_extra_links = (MlflowLink(),)
    ui_color = "#dff0d8"
    result_keys: Sequence[str] = ("checkpoint_uri", "previous_checkpoint_uri", "version")

    def __init__(
        self, *, model_name: str, alias: str = "production", mlflow_conn_id: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.model_name = model_name
        self.alias = alias
        self.mlflow_conn_id = mlflow_conn_id
        self.outlets = [*self.outlets, _OUTLET, _SNAPSHOT_OUTLET]

    def pin(self, alias: Alias, entry: Version) -> None:
        """Keep the model from being pruned. `rayxla run` replaces this, to leave the DAG's real store alone."""
        from airflow_provider_rayxla.checkpoints import pins

        pins.pin(alias, entry)

    def open_alias(self) -> Alias:
        from airflow_provider_rayxla.store.models.aliases import Alias
        from airflow_provider_rayxla.tracking.limits import check_alias

        alias = Alias(self.open_store(), as_text("model_name", self.model_name), as_text("alias", self.alias))
        if self.mlflow:
            check_alias(alias.name)
        return alias

    def move(self, context: Any, alias: Alias, wish: object, decide: Callable[[Sequence[Version]], Version]) -> Json:
        """Append the version that `decide` returns to the alias, and emit the asset event.

        `wish` identifies the requested change. If an earlier try already wrote a version for the same `wish`, that
        version is reused.
        """
        from airflow_provider_rayxla.execution.task_instance import describe_task

        state, max_tries = context["task_state_store"], context["ti"].max_tries
        record = state.get(_TOKEN_KEY) or {"secret": secrets.token_hex(8)}
        cleared = record.get("max_tries", max_tries) != max_tries
        state.set(_TOKEN_KEY, {**record, "max_tries": max_tries})
        token = digest([record["secret"], wish])

        def once(history: Sequence[Version]) -> Version:
            # A retry accepts its own version anywhere in the history. After a Clear, only the latest one counts,
            # because a version that has since been replaced must not be announced as the model in use.
            own = [entry for entry in (history[-1:] if cleared else history) if entry.token == token]
            if own:
                self.log.info("[rayxla] An earlier try wrote version %s.", own[-1].version)
                return own[-1]
            entry = decide(history)
            self.pin(alias, entry)
            return replace(entry, token=token, created_at=time.time(), airflow=to_json(describe_task(context)))

        entry = alias.append(once)
        back = f", back at version {entry.returned_to}" if entry.returned_to else ""
        self.log.info("[rayxla] %s is at version %s%s: %s", alias, entry.version, back, entry.checkpoint_uri)
        if entry.hold:
            self.log.warning("[rayxla] %s is on hold: nothing is promoted until a task has release_hold=True.", alias)
        extra = {key: value for key, value in to_json(entry).items() if key not in ("token", "parent")}
        extra = xcom.masked(extra) | {"model_name": alias.model_name, "alias": alias.name}
        # The Models page reads many events at once.
        event = {**extra, "comparisons": [check for check in extra["comparisons"] if not check["slice"]]}
        context["outlet_events"][_OUTLET].add(model_asset(alias.model_name, alias.name), extra=event)
        self._announce_snapshot(context, alias, entry)
        context["ti"].xcom_push(_MOVE_KEY, extra)
        self._reads, self._writes = [entry.checkpoint_uri], [str(alias)]
        if self.mlflow:
            try:
                self.mirror_alias(context, alias)
            except RayXLAError as error:
                raise MlflowError(
                    f"{alias} is at version {entry.version} in the store, but MLflow has not followed. A retry or a "
                    f"Clear of this task catches up. {error.message}"
                ) from None
        return self.returning(context, {key: extra[key] for key in self.result_keys})

    def _announce_snapshot(self, context: Any, alias: Alias, entry: Version) -> None:
        """The alias has moved by now, so a snapshot that cannot be read must not keep that from being announced."""
        try:
            shown = entry.snapshot_uri and alias.store.read(entry.snapshot_uri, "snapshot")
        except RayXLAError as error:
            self.log.warning("[rayxla] The pages will lack this version's curves and data. %s", error.message)
            return
        if shown:
            extra = xcom.masked({**shown, "snapshot_uri": entry.snapshot_uri})
            context["outlet_events"][_SNAPSHOT_OUTLET].add(snapshot_asset(alias.model_name, alias.name), extra=extra)


class PromoteCheckpointOperator(BaseAliasOperator):
    """Moves an alias to the candidate if it reaches `threshold`, surely beats the champion, and no guard objects.

    Returns `checkpoint_uri`, `previous_checkpoint_uri`, `version`, [`comparisons`](evidence.md#results) and
    `comparisons_uri`.

    :param candidate: The result of a training or evaluation task, or a list of them, of which the best is taken.
    :param baseline: The result of evaluating the champion on the same rows. With `None`, the candidate's own baseline
        is used, or else the champion's recorded score.
    :param metric: The name of the logged metric to compare.
    :param metric_mode: `min` if a lower value is better, `max` if a higher one is, or a dict by metric. `None` takes
        [what is known](promotion.md#which-way-is-better), or fails.
    :param min_improvement: By how much the candidate must beat the champion, in the metric's units. With `0`, a tie is
        rejected.
    :param confidence: [How sure](evidence.md#the-decision) that gain must be. `None` compares the bare numbers.
    :param guards: By how much each of these metrics may be worse than the champion's, overall and in any slice.
    :param threshold: A value that the metric must reach, even if there is no champion yet.
    :param on_reject: Whether a rejection should `skip` or `fail` the task.
    :param allow_older: Accept a model of an earlier logical date than the champion's.
    :param allow_seen_rows: Accept a score on [rows that a model was trained
        on](promotion.md#rows-that-a-model-has-seen).
    :param release_hold: Promote although a rollback put the alias on hold.
    """

    result_keys = (*BaseAliasOperator.result_keys, "comparisons", "comparisons_uri")
    template_fields: Sequence[str] = (
        *("candidate", "baseline", "metric", "metric_mode", "min_improvement", "threshold", "on_reject"),
        *("allow_older", "allow_seen_rows", "release_hold", "confidence", "guards", *BaseAliasOperator.template_fields),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("candidate", "baseline", "metric_mode", "guards"), "json"
    )

    def __init__(
        self,
        *,
        candidate: Any,
        metric: str,
        baseline: Any = None,
        metric_mode: str | Mapping[str, str] | None = None,
        min_improvement: float | str = 0,
        confidence: float | str | None = 0.95,
        guards: Mapping[str, float] | str | None = None,
        threshold: float | str | None = None,
        on_reject: str = "skip",
        allow_older: bool | str = False,
        release_hold: bool | str = False,
        allow_seen_rows: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.candidate = candidate
        self.metric = metric
        self.baseline = baseline
        self.metric_mode = metric_mode
        self.min_improvement = min_improvement
        self.confidence = confidence
        self.guards = guards
        self.threshold = threshold
        self.on_reject = on_reject
        self.allow_older = allow_older
        self.release_hold = release_hold
        self.allow_seen_rows = allow_seen_rows

    def execute(self, context: Any) -> Json:
        from airflow_provider_rayxla.execution.tracking import only_warning

        with as_task_failure(context):
            skips = as_choice("on_reject", self.on_reject, ("skip", "fail")) == "skip"
            try:
                return self._promote(context)
            except RejectedError as rejection:
                self.log.info("[rayxla] %s", rejection.message)
                xcom.push(context, "rejection", rejection.message)
                if self.mlflow:
                    # An earlier promotion may have run out of retries during an outage.
                    with only_warning(self.log):
                        self.mirror_alias(context, self.open_alias())
                if skips:
                    raise AirflowSkipException(rejection.message) from None
                raise

    def _promote(self, context: Any) -> Json:
        from airflow_provider_rayxla.planning.promote import Scores, read_rules
        from airflow_provider_rayxla.store.models import promotion

        alias, rules, given = self.open_alias(), read_rules(Arguments(self)), literal(self.candidate)
        results = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        scores = Scores(alias.store.storage, [rules.metric, *rules.guards])
        candidates = [scores.of_result("candidate", result) for result in results]
        candidates = promotion.ranked(candidates, rules, alias.history() if len(candidates) > 1 else ())
        baseline = None if unset(self.baseline) else scores.of_result("baseline", self.baseline, may_be_empty=True)

        def decide(history: Sequence[Version]) -> Version:
            champion = history[-1] if history else None
            try:
                winner, entry, numbers = promotion.choose(history, candidates, baseline, rules, scores.of_champion)
            except RejectedError as rejection:
                _record(context, alias, candidates[0], champion, list(rejection.comparisons))
                raise
            notes = [check.note for check in entry.comparisons if check.rule == "min_improvement" and check.note]
            warnings = promotion.warnings(winner, baseline or winner.baseline)
            self.log.info("[rayxla] %s", " ".join([f"The candidate wins with {numbers}.", *notes]))
            for warning in warnings:
                self.log.warning("[rayxla] %s", warning)
            xcom.push(context, _COMPARISON_KEY, " ".join([f"The candidate won with {numbers}.", *warnings]))
            return replace(entry, **_record(context, alias, winner, champion, entry.comparisons))

        return self.move(context, alias, candidates[0].checkpoint_uri, decide)


def _record(
    context: Any, alias: Alias, candidate: Measured, champion: Version | None, checks: list[Comparison]
) -> Json:
    """Put the comparisons and a snapshot in the store, and the decision in XCom. Returns fields for a `Version`."""
    from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
    from airflow_provider_rayxla.execution import snapshot
    from airflow_provider_rayxla.store.models import comparisons
    from airflow_provider_rayxla.store.models.origins import origins

    store, uri = alias.store, None
    if checks:
        document = store.encode("comparisons", {"comparisons": list(map(to_json, checks))})
        uri = store.put(store.content_uri("uploads", document, "/comparisons.json"), document)
    kept = comparisons.most_telling(checks, _MOST_SLICE_COMPARISONS)
    record = Checkpoint.open(store.storage, candidate.checkpoint_uri).record
    made_by = origins(store, record, candidate.job_id)
    taken = snapshot.take(made_by, record, candidate)
    made_by = snapshot.with_instance_ids(made_by, taken)
    shown = ("checkpoint_uri", "version", "created_at", "trained_by", "evaluated_by", "prepared_by")
    decision = {
        "model_name": alias.model_name,
        "alias": alias.name,
        "candidate": {"checkpoint_uri": candidate.checkpoint_uri, **made_by},
        "champion": champion and {key: getattr(champion, key) for key in shown},
        "comparisons": list(map(to_json, kept)),
        "comparisons_uri": uri,
    }
    xcom.push(context, _DECISION_KEY, decision)
    return {**made_by, "comparisons": kept, "comparisons_uri": uri, "snapshot_uri": snapshot.put(store, taken)}


class RollbackModelOperator(BaseAliasOperator):
    """Returns an alias to the previous champion, or to `to_version`. With `hold`, nothing is promoted until released.

    Returns `checkpoint_uri`, `previous_checkpoint_uri` and `version`.

    :param to_version: The version to return to. `None` means the previous champion.
    :param hold: Reject every promotion until one passes `release_hold=True`.
    """

    template_fields: Sequence[str] = ("to_version", "hold", *BaseAliasOperator.template_fields)

    def __init__(self, *, to_version: int | str | None = None, hold: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.to_version = to_version
        self.hold = hold

    def execute(self, context: Any) -> Json:
        from airflow_provider_rayxla.store.models.rollback import roll_back

        with as_task_failure(context):
            version, hold = Arguments(self).optional("to_version", as_int), as_bool("hold", self.hold)
            decide = partial(roll_back, to_version=version, hold=hold)
            return self.move(context, self.open_alias(), [version, hold], decide)
