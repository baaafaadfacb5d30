"""Rows to predict on lack their label, and that is fine. A column that a result depends on must not be lacking.

Which is which is measured: made-up values stand in for the absent columns, and the result must not change.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayxla.protocol.errors import DataError, name_some
from airflow_provider_rayxla.rows.columns import same_values
from airflow_provider_rayxla.rows.raw_types import placeholder
from airflow_provider_rayxla.usercode.building import as_typed

_SAMPLE_ROWS = 64


def lacking(names: Sequence[str], consequence: str, traceback: str | None = None) -> DataError:
    return DataError(
        f"The rows lack {name_some(map(repr, names), 20)}, which the model was trained with, and {consequence}. "
        "Add what is missing to the rows.",
        traceback=traceback,
    )


def _with_placeholders(table: pa.Table, schema: pa.Schema, unknown: Sequence[str], number: int) -> pa.Table:
    made = {name: placeholder(schema.field(name).type, number, len(table)) for name in unknown}
    names = dict.fromkeys([*(n for n in schema.names if n in made or n in table.column_names), *table.column_names])
    return pa.table({name: made[name] if name in made else table[name] for name in names})


def influenced(
    run: Callable[[pa.Table], pa.Table],
    table: pa.Table,
    schema: pa.Schema,
    unknown: Sequence[str],
    absent: Sequence[str],
    *,
    handed_through: bool,
) -> list[str]:
    """The columns of `run(table)` that change with the `unknown` ones, whose places and types `schema` has.

    If `run` fails only for want of them, that is an error which names the `absent` raw columns.
    With `handed_through`, an unknown column may come out as it went in, as a label does beside its prediction.
    """
    sample, trials = table.slice(0, _SAMPLE_ROWS), []
    for number in (1, 0):
        # The user's code may well refuse a made-up value.
        with suppress(Exception):
            filled = _with_placeholders(sample, schema, unknown, number)
            trials.append((filled, run(filled)))
    try:
        plain, again = run(sample), run(sample)
    except Exception as error:
        if not trials:
            raise
        cause = as_typed(error)
        raise lacking(absent, f"fails without: {cause.message.rstrip('.')}", cause.traceback) from None

    def changes(name: str, filled: pa.Table, result: pa.Table) -> bool:
        comparable = name in result.column_names and len(result) == len(plain) == len(again)
        if not comparable or not same_values(plain[name], again[name]) or same_values(plain[name], result[name]):
            return False
        return not (handed_through and name in unknown and same_values(result[name], filled[name]))

    return [name for name in plain.column_names if any(changes(name, *trial) for trial in trials)]
