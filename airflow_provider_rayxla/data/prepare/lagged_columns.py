"""Finding the columns outside `feature_columns` that a transform reads in a group's earlier rows, such as the label.

The rows to predict on need not have them, but their history must.
"""

from collections.abc import Callable, Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare import comparing
from airflow_provider_rayxla.data.prepare.feature_columns import Effect
from airflow_provider_rayxla.data.prepare.groups import RowNumbers
from airflow_provider_rayxla.data.prepare.origins import Traced, Tracer
from airflow_provider_rayxla.data.schema.columns import among
from airflow_provider_rayxla.usercode.seeding import seeded


def _changed(one: Traced, other: Traced, names: list[str]) -> list[str]:
    """Which of these columns differ, for the rows of `one`. The `other` may have more rows."""
    table = other[1].filter(np.isin(other[0], one[0]))
    present = set(table.column_names)
    return [n for n in names if n not in present or comparing.differing(one[1].select([n]), table.select([n]))]


def find(
    tracer: Tracer,
    rows: pa.Table,
    last: RowNumbers,
    left_out: list[str],
    known: Collection[str],
    as_in_prediction: Callable[[pa.Table], pa.Table],
) -> tuple[list[str], Effect] | None:
    """Treat the `last` row of each group as one to predict on, whose columns in `left_out` are null.

    Returns those of them that the earlier rows need, and what the nulls do. Returns None if the earlier rows need none,
    or if the transform does not take such nulls. `known` has the columns that were found before.
    """

    def of_last_rows(table: pa.Table) -> Traced:
        with seeded(0):
            origins, prepared = tracer(table)
        return origins[np.isin(origins, last)], prepared.filter(np.isin(origins, last))

    def suffices(needed: Collection[str]) -> bool:
        with suppress(Exception):
            fewer = of_last_rows(blank.drop_columns([name for name in left_out if name not in needed]))
            return not _changed(unlabelled, fewer, intact)
        return False

    earlier = pa.array(np.arange(len(rows)), mask=np.isin(np.arange(len(rows)), last))
    pairs = zip(rows.column_names, rows.columns, strict=True)
    blank = as_in_prediction(pa.table({n: values.take(earlier) if n in left_out else values for n, values in pairs}))
    try:
        whole, unlabelled = of_last_rows(rows), of_last_rows(blank)
    except Exception:
        return None
    if not len(whole[0]) or not np.isin(whole[0], unlabelled[0]).all():
        return None
    changed = _changed(whole, unlabelled, whole[1].column_names)
    random = _changed(whole, of_last_rows(rows), changed) if changed else []
    intact = [name for name in whole[1].column_names if name not in changed]
    lagged = [name for name in left_out if name in known]
    if not suffices(lagged):
        lagged = [name for name in left_out if name in known or not suffices({*left_out} - {name})]
        # Either of two columns may do, so that neither is missed alone.
        lagged = lagged if suffices(lagged) else left_out
    changed = [name for name in changed if name not in random]
    constant = not comparing.varying(unlabelled[1].select(among(changed, unlabelled[1])))
    return (lagged, Effect(left_out, [], changed, [*intact, *random], constant)) if lagged else None
