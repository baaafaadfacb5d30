"""Writing an evaluation's report, and choosing the part of it that is small enough for XCom."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from airflow_provider_rayxla.protocol.evaluate import Baseline, EvaluateResult, Scored
from airflow_provider_rayxla.protocol.evidence import Summary
from airflow_provider_rayxla.store.models import directions, reports
from airflow_provider_rayxla.store.root import Store

# The result has intervals for this many metrics. Its slices have fewer of them, and so many values in all.
_MOST_METRICS, _MOST_METRICS_OF_A_SLICE, _MOST_VALUES_OF_SLICES, _MOST_SLICES = 50, 10, 100, 30
_LONGEST_VALUE = 200


def _only(summary: Summary, names: Collection[str]) -> Summary:
    parts: dict[str, Any] = {
        key: {name: values[name] for name in names if name in values}
        for key, values in vars(summary).items()
        if isinstance(values, dict)
    }
    return replace(summary, **parts, value=summary.value and summary.value[:_LONGEST_VALUE])


def _modes(result: EvaluateResult) -> dict[str, str]:
    """The direction of each metric for which all that is known agrees."""
    recorded = result.scoring.directions if result.scoring else {}
    said = {name: set(directions.with_name(name, recorded.get(name, {})).values()) for name in result.metrics or {}}
    return {name: modes.pop() for name, modes in said.items() if len(modes) == 1}


def _have_same_rows(one: EvaluateResult, other: EvaluateResult) -> bool:
    checksums = {
        result.scoring.batches.checksum for result in (one, other) if result.scoring and result.scoring.batches
    }
    return one.rows == other.rows and len(checksums) == 1


def publish(store: Store, model: Scored, baseline: Scored | None = None) -> EvaluateResult:
    result, modes = model.result, _modes(model.result)
    same_rows = bool(baseline and _have_same_rows(result, baseline.result))
    report = reports.build(model.evidence, baseline.evidence if baseline else None, modes, same_rows=same_rows)
    names = sorted(report.overall.metrics, key=lambda name: name not in modes)[:_MOST_METRICS]
    overall, of_slices = _only(report.overall, names), names[:_MOST_METRICS_OF_A_SLICE]
    shown = report.slices[: min(_MOST_SLICES, _MOST_VALUES_OF_SLICES // max(len(of_slices), 1))]
    result = replace(
        result,
        intervals=overall.intervals,
        no_intervals=model.evidence.no_intervals,
        metric_modes={name: modes[name] for name in names if name in modes},
        slices=[_only(summary, of_slices) for summary in shown],
        slice_count=len(report.slices),
        report_uri=reports.put(store, report),
    )
    if baseline is None:
        return result
    other = baseline.result
    return replace(
        result,
        baseline=Baseline(str(other.checkpoint_uri), other.rows, other.datamodule, other.warning, other.scoring),
        baseline_metrics=other.metrics,
        baseline_intervals=overall.baseline_intervals,
        differences=overall.differences,
        difference_intervals=overall.difference_intervals,
    )
