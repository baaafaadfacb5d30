"""A model's scores, with where and how they were measured, and whether two models' scores can be compared."""

import math
from dataclasses import dataclass, field, replace

from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean, name_some
from airflow_provider_rayxla.protocol.evidence import Evidence, Measurement
from airflow_provider_rayxla.protocol.scoring import Directions, Scoring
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
    # What training and evaluation say of the direction of each metric that the promotion looks at.
    directions: Directions = field(default_factory=dict)
    # For metrics without `scoring`: training's batch size and number of workers, from which earlier releases took the
    # batches for evaluation. It is not set if the batches are known to have been different.
    training_batches: str | None = None
    # What an evaluation measured beside the bare metrics, and where its report is.
    evidence: Evidence | None = None
    report_uri: str | None = None
    # The model that the same evaluation scored beside this one.
    baseline: "Measured | None" = None

    @property
    def data(self) -> str:
        return f"split {self.split!r} of {self.dataset_uri or self.datamodule or 'a DataModule'}"

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else None


def as_promoted(champion: Version) -> Measured:
    """What an alias's version itself says of the champion's score."""
    measured = Measured(champion.checkpoint_uri, champion.metrics, champion.dataset_uri, champion.split)
    return replace(measured, seen_rows=champion.seen_rows, scoring=champion.scoring, report_uri=champion.report_uri)


def evidence_of(measured: Measured) -> Evidence:
    if measured.evidence:
        return measured.evidence
    batches = measured.scoring and measured.scoring.batches
    metrics = {name: measured.value(name) for name in measured.metrics}
    reason = "a training task, or an earlier release, measured the metrics"
    return Evidence(Measurement(batches.rows if batches else 0, metrics), no_intervals=reason)


def check_logged(who: str, measured: Measured, metric: str) -> None:
    if metric not in measured.metrics:
        logged = name_some(map(repr, sorted(measured.metrics)), 50) or "none"
        raise ConfigurationError(
            f"There is no metric {metric!r} for {who}, {measured.checkpoint_uri}. Its metrics are: {logged}."
            f"{did_you_mean(metric, measured.metrics)} Set metric to one of them, or log it. "
            "On every split, evaluation runs test_step if the model has one."
        )


def check_comparable(models: dict[str, Measured], metric: str) -> None:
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
