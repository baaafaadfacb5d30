"""Gathering what promotion decides on: a task's result, with what the store knows of its model and its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from airflow_provider_rayxla.checkpoints import seen_rows
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint, plain_metrics
from airflow_provider_rayxla.planning.arguments import (
    Arguments,
    as_bool,
    as_choice,
    as_dict,
    as_number,
    as_text,
    literal,
    unset,
)
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.evaluate import Baseline
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models import directions, reports
from airflow_provider_rayxla.store.models.aliases import Version
from airflow_provider_rayxla.store.models.measured import Measured, as_promoted
from airflow_provider_rayxla.store.models.promotion import Rules


def read_metric_mode(value: Any, metric: str | None) -> str | None:
    """Return the direction that `metric_mode` gives for `metric`. It may be a single one, or a dict by metric."""
    given = literal(value)
    if isinstance(given, Mapping):
        modes = {name: as_choice(f"metric_mode[{name!r}]", mode, directions.MODES) for name, mode in given.items()}
        return modes.get(metric)
    return None if unset(given) else as_choice("metric_mode", given, directions.MODES)


def read_rules(given: Arguments) -> Rules:
    metric = given.read("metric", as_text)
    confidence = given.optional("confidence", as_number)
    if confidence is not None and not 0.5 < confidence < 1:
        raise ConfigurationError(f"confidence is {confidence:g}, but must be above 0.5 and below 1, or None.")
    guards = {
        name: as_number(f"guards[{name!r}]", loss, minimum=0) for name, loss in given.read("guards", as_dict).items()
    }
    # A single direction is that of `metric` alone.
    modes = given["metric_mode"] if isinstance(literal(given["metric_mode"]), Mapping) else None
    return Rules(
        metric=metric,
        metric_mode=read_metric_mode(given["metric_mode"], metric),
        min_improvement=given.read("min_improvement", as_number),
        threshold=given.optional("threshold", as_number),
        allow_older=given.read("allow_older", as_bool),
        release_hold=given.read("release_hold", as_bool),
        allow_seen_rows=given.read("allow_seen_rows", as_bool),
        confidence=confidence,
        guards=guards,
        guard_modes={name: mode for name in guards if (mode := read_metric_mode(modes, name))},
    )


class Scores:
    """Makes the `Measured` of each model that a promotion by these `metrics` looks at."""

    def __init__(self, storage: Storage, metrics: Sequence[str]) -> None:
        self.storage, self.metrics = storage, metrics
        self._report = cache(partial(reports.read, storage))
        self._manifest = cache(partial(seen_rows.find_manifest, storage))

    def of_result(self, name: str, value: Any, *, may_be_empty: bool = False) -> Measured:
        """Read a task's result. A training's result has no `split`, and counts as scored on its validation split."""
        result = literal(value)
        is_result = isinstance(result, Mapping) and "metrics" in result
        if not is_result or not (may_be_empty or result.get("checkpoint_uri")):
            raise ConfigurationError(
                f"{name} is {repr(result)[:200]}, but must be the whole result of a training or an evaluation task."
            )
        measured = Measured(
            checkpoint_uri=result.get("checkpoint_uri") or "",
            metrics=plain_metrics(result["metrics"] or {}),
            dataset_uri=result.get("dataset_uri"),
            split=result.get("split", "val"),
            datamodule=result.get("datamodule"),
            seen_rows=result.get("warning"),
            job_id=result.get("job_id"),
            scoring=from_json(Scoring, result["scoring"]) if result.get("scoring") else None,
            report_uri=result.get("report_uri"),
        )
        if result.get("baseline") and measured.report_uri:
            other = from_json(Baseline, result["baseline"])
            baseline = replace(
                measured,
                checkpoint_uri=other.checkpoint_uri,
                metrics=plain_metrics(result["baseline_metrics"]),
                datamodule=other.datamodule,
                seen_rows=other.warning,
                scoring=other.scoring,
                evidence=self._report(measured.report_uri).baseline,
            )
            measured = replace(measured, baseline=self._completed(baseline, evaluated=True))
        return self._completed(measured, evaluated="split" in result)

    def of_champion(self, champion: Version) -> Measured:
        return self._completed(as_promoted(champion), evaluated=bool(champion.evaluated_by) or champion.split != "val")

    def _completed(self, measured: Measured, *, evaluated: bool) -> Measured:
        """Add what the checkpoint's metadata says about the model and about how it was scored."""
        if measured.report_uri and not measured.evidence:
            measured = replace(measured, evidence=self._report(measured.report_uri).model)
        checkpoint = Checkpoint.find(self.storage, measured.checkpoint_uri) if measured.checkpoint_uri else None
        record = checkpoint.record if checkpoint else None
        if record is None:
            return measured
        scoring = measured.scoring or (None if evaluated else record.scoring)
        of_evaluation = scoring.directions if scoring else {}
        batches = f"{record.global_batch_size} rows on {record.workers.num_workers} workers"
        return replace(
            measured,
            logical_date=record.airflow.logical_date,
            scoring=scoring,
            directions={
                name: {**directions.recorded(record, name), **of_evaluation.get(name, {})} for name in self.metrics
            },
            seen_rows=self._why_seen(measured, record) or measured.seen_rows,
            training_batches=batches if scoring in (None, record.scoring) else None,
        )

    def _why_seen(self, measured: Measured, record: CheckpointMetadata) -> str | None:
        """Say why the model may have been trained on the rows that it was scored on, if it may.

        An evaluation checks this too. But a training's result has no such check, and the evaluations of an earlier
        release did not consider warm starts.
        """
        uri, split = measured.dataset_uri, measured.split
        manifest = self._manifest(uri)
        return seen_rows.why_seen(self.storage, record, uri, manifest, split) if manifest and uri and split else None
