"""Rows to predict on lack their label, and that is fine. A column that a result depends on must not be lacking.

Which is which is measured: made-up values stand in for the absent columns, and the result must not change.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.protocol.errors import DataError, name_some
from airflow_provider_rayxla.rows.arrays import is_number
from airflow_provider_rayxla.rows.columns import same_tables, same_values
from airflow_provider_rayxla.rows.raw_types import placeholder
from airflow_provider_rayxla.usercode.building import as_typed

Run = Callable[[pa.Table], pa.Table]

_SAMPLE_ROWS = 64
_NOT_TEXT = pa.struct([("made_up", pa.int64())])


def lacking(names: Sequence[str], consequence: str, traceback: str | None = None) -> DataError:
    return DataError(
        f"The rows lack {name_some(map(repr, names), 20)}, which the model was trained with, and {consequence}. "
        "Add what is missing to the rows. A column that is null in every row counts as missing.",
        traceback=traceback,
    )


def _with_placeholders(table: pa.Table, schema: pa.Schema, unknown: Sequence[str], number: int) -> pa.Table:
    made = {name: placeholder(schema.field(name).type, number, len(table)) for name in unknown}
    names = dict.fromkeys([*(n for n in schema.names if n in made or n in table.column_names), *table.column_names])
    return pa.table({name: made[name] if name in made else table[name] for name in names})


def _samples(table: pa.Table) -> list[pa.Table]:
    """Rows from all over the table. A zero would hide what it is multiplied by, so they come again with ones."""
    sample = table.take(np.linspace(0, len(table) - 1, min(len(table), _SAMPLE_ROWS)).astype(np.int64))
    numbers = [name for name in sample.column_names if is_number(sample[name].type)]
    ones = {
        name: pc.if_else(pc.equal(sample[name], 0), pa.scalar(1, sample[name].type), sample[name]) for name in numbers
    }
    other = pa.table({**dict(zip(sample.column_names, sample.columns, strict=True)), **ones})
    return [sample] if not numbers or same_tables(sample, other) else [sample, other]


def _is_looked_up(run: Run, sample: pa.Table, schema: pa.Schema, name: str, plain: pa.Table) -> bool:
    """Made-up text is in no vocabulary, and so changes nothing. Code that looks it up fails on what is not text."""
    with suppress(Exception):
        if same_tables(run(_with_placeholders(sample, schema, [name], 1)), plain):
            try:
                run(_with_placeholders(sample, pa.schema([(n, _NOT_TEXT) for n in schema.names]), [name], 1))
            except Exception:
                return True
    return False


def _trials(run: Run, sample: pa.Table, schema: pa.Schema, unknown: Sequence[str]) -> list[tuple[pa.Table, pa.Table]]:
    trials = []
    for number in (1, 0):
        with suppress(Exception):
            filled = _with_placeholders(sample, schema, unknown, number)
            trials.append((filled, run(filled)))
    return trials


def _changed(
    run: Run, sample: pa.Table, schema: pa.Schema, unknown: Sequence[str], absent: Sequence[str], handed_through: bool
) -> list[str] | None:
    # The user's code may well refuse a made-up label, which must not keep the other columns from being tried.
    trials = _trials(run, sample, schema, unknown)
    if not trials and len(unknown) > 1:
        trials = [trial for name in unknown for trial in _trials(run, sample, schema, [name])]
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

    if not len(plain):
        return None
    text = [name for name in unknown if "string" in str(schema.field(name).type) and not handed_through]
    if any(_is_looked_up(run, sample, schema, name, plain) for name in text):
        return list(plain.column_names)
    return [name for name in plain.column_names if any(changes(name, *trial) for trial in trials)]


def influenced(
    run: Run, table: pa.Table, schema: pa.Schema, unknown: Sequence[str], absent: Sequence[str], *, handed_through: bool
) -> list[str] | None:
    """The columns of `run(table)` that change with the `unknown` ones, whose places and types `schema` has.

    None if it returns no row to tell by. If it fails only for want of them, that is an error which names the `absent`
    columns. With `handed_through`, an unknown column may come out as it went in, as a label does beside its prediction.
    """
    sample, *altered = _samples(table)
    found = _changed(run, sample, schema, unknown, absent, handed_through)
    if found is None and len(table) > len(sample):
        found = _changed(run, table, schema, unknown, absent, handed_through)
    for rows in altered if found == [] else ():
        with suppress(Exception):
            found = _changed(run, rows, schema, unknown, absent, handed_through) or []
    return found
