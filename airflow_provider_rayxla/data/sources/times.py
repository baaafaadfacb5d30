"""Reading a column of times: its instants, their range, and the rows within a period."""

from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.refusals import setting
from airflow_provider_rayxla.data.schema.conversions import first_refused
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, did_you_mean
from airflow_provider_rayxla.protocol.periods import Period, Times

_ISO = r"^(\d{4}-\d\d-\d\d|$)"


def _converted(values: pa.Array) -> pa.Array:
    """Convert dates, times or ISO 8601 text to microseconds since the epoch. Raise ValueError for anything else."""
    if values.type in (pa.string(), pa.large_string()):
        words = values.dictionary_encode()
        if pc.match_substring_regex(words.dictionary, _ISO).false_count:
            raise ValueError("not ISO")
        values = pa.array(pd.to_datetime(words.dictionary.to_pandas(), format="ISO8601", utc=True)).take(words.indices)
    if not (pa.types.is_timestamp(values.type) or pa.types.is_date(values.type) or values.null_count == len(values)):
        raise ValueError("not a time")
    return values.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64())


def instants_in(values: pa.Array, column: str, argument: str) -> pa.Array:
    """The values of a column that `argument` names, in microseconds since the epoch."""
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    with suppress(ValueError):
        return _converted(values)
    raise DataError(
        f"{repr(first_refused(values.drop_null(), _converted))[:80]} in the column {column!r} of {argument} "
        f"is not a date or time. Give its format, as in {setting(date_formats={column: '%Y%m%d'})}."
    )


def _instants(table: pa.Table, column: str, name: str) -> pa.Array:
    if column not in table.column_names:
        near = did_you_mean(column, table.column_names)
        raise ConfigurationError(f"split_time_by names {column!r}, which is not a column of {name}.{near}")
    try:
        return instants_in(table[column].combine_chunks(), column, "split_time_by")
    except DataError as error:
        raise DataError(f"{name}: {error.message}") from None


def times_in(table: pa.Table, column: str, name: str) -> Times:
    instants = _instants(table, column, name)
    return Times(pc.min(instants).as_py(), pc.max(instants).as_py(), instants.null_count)


def rows_in(table: pa.Table, period: Period, name: str) -> pa.Table:
    instants = _instants(table, period.column, name)
    first, last = (
        -(2**63) if period.start is None else period.start,
        2**63 - 1 if period.end is None else period.end - 1,
    )
    return table.filter(
        pc.and_(pc.greater_equal(instants, first), pc.less_equal(instants, last)).fill_null(period.nulls)
    )
