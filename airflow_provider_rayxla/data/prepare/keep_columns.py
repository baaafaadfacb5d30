"""`keep_columns`: raw columns, such as ids, that are put beside the prepared rows.

If it cannot be established which raw row a prepared row came from, the task fails rather than attach a wrong id.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.prepare.groups import RowNumbers
from airflow_provider_rayxla.data.prepare.origins import TransformCall, first_positions
from airflow_provider_rayxla.data.schema.columns import from_batch
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean

_MOST_PARTS = 250


def _untraced(argument: str, name: str, call: TransformCall) -> ConfigurationError:
    way_out = f"return {name!r} unchanged, or" if name in call.given.column_names else "return"
    unseen = ""
    if name not in call.given.column_names:
        unseen = f" It does not get {name!r}, which was no column in training or is not among feature_columns."
    return ConfigurationError(
        f"{argument} names {name!r}, but the transform's rows cannot be traced to the raw ones. Let it "
        f"{way_out} a DataFrame that keeps its index, which merge and reset_index replace.{unseen}"
    )


def _as_keys(table: pa.Table) -> list[str]:
    return [repr(row) for row in zip(*(values.to_pylist() for values in table.columns), strict=True)]


def _by_parts(values: pa.ChunkedArray, call: TransformCall) -> list[int] | None:
    """For each prepared row, a raw row with the right one of a few `values`. None if that cannot be established.

    The rows of each value are transformed on their own, and the results are matched with the prepared rows by their
    content. Equal prepared rows may so trade their values, which changes no metric of a slice.
    """
    codes = pc.dictionary_encode(values.combine_chunks(), null_encoding="encode").indices.fill_null(-1).to_numpy()
    if len(distinct := np.unique(codes)) > _MOST_PARTS:
        return None
    waiting: dict[str, list[int]] = defaultdict(list)
    for code in distinct:
        rows = np.flatnonzero(codes == code)
        for key in _as_keys(call.transformed(call.given.take(rows))):
            waiting[key].append(int(rows[0]))
    found = [waiting[key].pop() if waiting[key] else -1 for key in _as_keys(call.prepared)]
    return None if -1 in found or any(waiting.values()) else found


def _as_returned(name: str, call: TransformCall) -> RowNumbers | None:
    """For each prepared row, find a raw row with the same value in the column `name`.

    Return None if the transform did not return that column, or seems to have changed its values.
    """
    given, prepared = call.given, call.prepared
    if name not in given.column_names or name not in prepared.column_names:
        return None
    raw = given[name]
    positions, firsts = first_positions(raw, prepared[name]), first_positions(raw, from_batch({name: raw})[name])
    if positions is None or firsts is None:
        return None
    returned_counts, raw_counts = (np.bincount(rows, minlength=len(raw)) for rows in (positions, firsts))
    if not ((returned_counts > raw_counts).any() and (returned_counts[raw_counts > 0] == 0).any()):
        return positions
    # Some values have become more frequent and others have disappeared. Either the transform changed values, as
    # clipping does, or it repeated and dropped whole rows, as a join does. To tell which, move the column's values
    # down by one row. Clipping then returns the same set of values as before, while a join returns another.
    shifted = given.set_column(given.column_names.index(name), name, raw.take(np.roll(np.arange(len(raw)), 1)))
    with suppress(Exception):
        if set(call.transformed(shifted)[name].to_pylist()) != set(prepared[name].to_pylist()):
            return positions
    return None


def kept_columns(
    names: Sequence[str],
    raw: pa.Table,
    prepared: pa.Table,
    call: TransformCall | None,
    origins: RowNumbers | None = None,
    *,
    for_slices: bool = False,
) -> dict[str, Any]:
    """Return the named columns, with one value for each prepared row.

    A name stands for the raw column if there is one, and otherwise for the prepared column. Without `origins`, they are
    traced through the `call`.
    """
    if origins is None and call and any(name in raw.column_names for name in names):
        trace = call.trace(names)
        origins = trace.origins if trace else None
    kept, argument = {}, "slice_by or resample_by" if for_slices else "keep_columns"
    for name in names:
        if name in raw.column_names:
            rows = _as_returned(name, call) if call and origins is None else origins
            if call and rows is None and for_slices:
                with suppress(Exception):
                    rows = np.array(_by_parts(raw[name], call), np.int64)
            if call and rows is None:
                raise _untraced(argument, name, call)
            kept[name] = from_batch({name: raw[name] if rows is None else raw[name].take(rows)})[name]
        elif name in prepared.column_names:
            kept[name] = prepared[name]
        else:
            near = did_you_mean(name, {*raw.column_names, *prepared.column_names})
            raise ConfigurationError(f"{argument} names {name!r}, which is neither a raw nor a prepared column.{near}")
    return kept
