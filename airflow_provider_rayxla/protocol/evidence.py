"""What an evaluation measures beside the bare metrics, and the comparisons that a promotion makes of it.

The rows are dealt at random into blocks, and each metric is measured on each block too. How much the blocks differ
shows the metric's noise. Two models get the same blocks, so the noise of their difference is known as well.
"""

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.checkpoint import Metrics

# The lower and the upper bound for each metric.
Intervals = dict[str, list[float]]


@dataclass(frozen=True)
class Measurement:
    """One model's metrics on all rows, or on the slice in which `column` has `value`."""

    rows: int
    metrics: Metrics
    # How many rows, or groups of `resample_by`, were dealt into the blocks.
    units: int = 0
    block_rows: list[int] = field(default_factory=list)
    # Each metric's value on each block.
    blocks: dict[str, list[float | None]] = field(default_factory=dict)
    column: str | None = None
    value: str | None = None

    @property
    def slice(self) -> str | None:
        return self.column and f"{self.column}={'null' if self.value is None else self.value}"


@dataclass(frozen=True)
class Evidence:
    """All that was measured of one model. If it has no blocks, `no_intervals` says why."""

    overall: Measurement
    slices: list[Measurement] = field(default_factory=list)
    slice_by: list[str] = field(default_factory=list)
    resample_by: list[str] = field(default_factory=list)
    no_intervals: str | None = None


@dataclass(frozen=True)
class Summary:
    """The metrics on all rows or on one slice, with 95% intervals. A difference is the model's less the baseline's."""

    rows: int
    metrics: Metrics
    intervals: Intervals
    baseline_metrics: Metrics | None = None
    baseline_intervals: Intervals | None = None
    differences: Metrics | None = None
    difference_intervals: Intervals | None = None
    column: str | None = None
    value: str | None = None


@dataclass(frozen=True)
class Report:
    """The document at an evaluation's `report_uri`. The worst of its `slices` come first."""

    overall: Summary
    slices: list[Summary]
    model: Evidence
    baseline: Evidence | None = None


@dataclass(frozen=True)
class Comparison:
    """One check of a promotion. `rule` is "threshold", "min_improvement" or "guard"."""

    rule: str
    metric: str
    passed: bool
    candidate: float | None
    # The champion's value, or the threshold.
    against: float | None
    # By how much the candidate is better, and by how much it has to be. A guard requires a negative gain.
    gain: float | None
    required: float
    # Bounds for the gain, each of which holds with `confidence`. Without them, `note` says why there are none.
    interval: list[float] | None = None
    confidence: float | None = None
    note: str | None = None
    slice: str | None = None
    rows: int | None = None
    # For a gain that is large enough but not certain, about how many rows would show it.
    rows_needed: int | None = None
