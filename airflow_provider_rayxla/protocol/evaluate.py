"""The evaluation job."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.evidence import Evidence, Intervals, Summary
from airflow_provider_rayxla.protocol.model import TrainedModelSpec
from airflow_provider_rayxla.protocol.scoring import Scoring


@dataclass(frozen=True)
class Baseline:
    """The second model of an evaluation. The fields are those of the first model's result."""

    checkpoint_uri: str
    rows: int
    datamodule: str | None
    warning: str | None
    scoring: Scoring | None


@dataclass(frozen=True)
class EvaluateResult:
    """What an evaluation task returns."""

    checkpoint_uri: str | None
    # The dataset that the task was given, even if a copy was prepared for this model. Promotion uses it to check that
    # two models were scored on the same data.
    dataset_uri: str | None
    split: str
    # Identifies the data when there is no dataset.
    datamodule: str | None = None
    metrics: Metrics | None = None
    rows: int = 0
    # If the model was trained on some of the evaluated rows, this explains why.
    warning: str | None = None
    scoring: Scoring | None = None
    # The fields down to `difference_intervals` are as in `Summary`.
    intervals: Intervals | None = None
    baseline_metrics: Metrics | None = None
    baseline_intervals: Intervals | None = None
    differences: Metrics | None = None
    difference_intervals: Intervals | None = None
    baseline: Baseline | None = None
    # Why no metric has an interval.
    no_intervals: str | None = None
    metric_modes: dict[str, str] = field(default_factory=dict)
    # The worst of the `slice_count` slices. The `Report` has all of them.
    slices: list[Summary] = field(default_factory=list)
    slice_count: int = 0
    report_uri: str | None = None

    def __str__(self) -> str:
        if self.metrics is None:
            return "Nothing was evaluated."
        against = f", against the baseline's {self.baseline_metrics}" if self.baseline else ""
        note = f" There are no intervals: {self.no_intervals}." if self.no_intervals else ""
        return f"Over {self.rows:,} rows of {self.split!r}: {self.metrics}{against}.{note}"


@dataclass(frozen=True)
class Scored:
    """What the workers return for one model."""

    result: EvaluateResult
    evidence: Evidence


@dataclass(frozen=True)
class ScoredModel(TrainedModelSpec):
    """How one model is evaluated."""

    kind: ClassVar[str] = "evaluate"

    # The result as far as it is known before the job runs. The job adds what it measures.
    asked: EvaluateResult
    # The archived code of a DataModule that this task was given.
    datamodule_code_uri: str | None
    # True if the user gave `global_batch_size`. It then also replaces the batch size of the user's own DataLoader.
    resizes: bool = False
    is_baseline: bool = False
    intervals: bool = True
    slice_by: list[str] = field(default_factory=list)
    resample_by: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EvaluateSpec(ScoredModel):
    """The arguments of an evaluation job."""

    baseline: ScoredModel | None = None
