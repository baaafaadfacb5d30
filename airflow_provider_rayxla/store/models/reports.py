"""An evaluation's report: building it from what was measured, and keeping it in the store."""

from collections.abc import Mapping

from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.evidence import Evidence, Intervals, Measurement, Report, Summary
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.intervals import estimate
from airflow_provider_rayxla.store.root import Store

# On each side of a 95% interval.
_RISK = 0.025


def _intervals(ours: Measurement, theirs: Measurement | None = None) -> Intervals:
    estimates = {name: estimate(name, ours, theirs) for name in ours.metrics}
    return {name: found.interval(_RISK) for name, found in estimates.items() if found}


def _summary(ours: Measurement, theirs: Measurement | None, *, same_rows: bool) -> Summary:
    differences = None
    if theirs and same_rows and (ours.column is None or ours.rows == theirs.rows):
        pairs = ((name, ours.metrics[name], theirs.metrics[name]) for name in ours.metrics if name in theirs.metrics)
        differences = {name: None if new is None or old is None else new - old for name, new, old in pairs}
    return Summary(
        ours.rows,
        ours.metrics,
        _intervals(ours),
        theirs.metrics if theirs else None,
        _intervals(theirs) if theirs else None,
        differences,
        None if differences is None else _intervals(ours, theirs),
        ours.column,
        ours.value,
    )


def _standing(summary: Summary, overall: Summary, modes: Mapping[str, str]) -> tuple[float, float]:
    """Lower is worse: how far a slice's worst metric surely falls behind, and then how far it seems to.

    It is compared with the baseline's on that slice, or else with the same metric on all rows.
    """
    found = []
    for name, mode in modes.items():
        whole, sign = overall.metrics.get(name), 1 if mode == "max" else -1
        if summary.metrics.get(name) is None:
            is_broken = (summary.baseline_metrics or overall.metrics).get(name) is not None
            found += [(-float("inf"), 0.0)] if is_broken else []
            continue
        compared = summary.differences is not None
        values, intervals = (
            (summary.differences, summary.difference_intervals) if compared else (summary.metrics, summary.intervals)
        )
        if whole is None or (value := (values or {}).get(name)) is None:
            continue
        level, size = 0 if compared else whole, abs(whole) or 1
        at_best = max((sign * (bound - level) / size for bound in (intervals or {}).get(name, ())), default=0)
        found.append((min(at_best, 0), sign * (value - level) / size))
    return min(found, default=(0, 0))


def build(model: Evidence, baseline: Evidence | None, modes: Mapping[str, str], *, same_rows: bool) -> Report:
    """`modes` has the direction of each metric whose direction is known."""
    overall = _summary(model.overall, baseline.overall if baseline else None, same_rows=same_rows)
    theirs = {(one.column, one.value): one for one in baseline.slices} if baseline else {}
    slices = [_summary(one, theirs.get((one.column, one.value)), same_rows=same_rows) for one in model.slices]
    return Report(overall, sorted(slices, key=lambda one: _standing(one, overall, modes)), model, baseline)


def put(store: Store, report: Report) -> str:
    data = store.encode("report", to_json(report))
    return store.put(store.content_uri("uploads", data, "/report.json"), data)


def read(storage: Storage, uri: str) -> Report:
    store = Store.containing(storage, uri, "uploads")
    body = store.read(uri, "report") if store else None
    if body is None:
        raise ConfigurationError(f"The report {uri} is gone. Evaluate the candidate again, with the alias as baseline.")
    return from_json(Report, body)
