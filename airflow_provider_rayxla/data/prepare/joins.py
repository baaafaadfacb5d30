"""Left joins of raw rows with tables that are in memory.

Each table is indexed once, so a batch or a request costs time for its own rows only. A null key matches nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.refusals import setting
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.schema.arrays import to_numpy
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, did_you_mean, name_some
from airflow_provider_rayxla.protocol.joins import Join, Matches

# For each row, by how many seconds its match is earlier. That is 0 in a join without a time, and -1 without a match.
Ages = NDArray[np.int64]

_UNITS_PER_SECOND = {"us": 10**6, "ns": 10**9}


def _plain_type(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "storage_type", kind)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type in which two keys are compared exactly, or None if there is none."""
    kinds, types = [kind for kind in map(_plain_type, (one, other)) if kind != pa.null()] or [pa.int64()], pa.types

    def each_is(*tests: Any) -> bool:
        return all(any(test(kind) for test in tests) for kind in kinds)

    if each_is(types.is_string, types.is_large_string, types.is_string_view):
        return pa.large_string()
    if each_is(types.is_timestamp, types.is_date):
        zoned = {getattr(kind, "tz", None) is not None for kind in kinds}
        unit = "ns" if any(getattr(kind, "unit", None) == "ns" for kind in kinds) else "us"
        return pa.timestamp(unit, "UTC" if True in zoned else None) if len(zoned) == 1 else None
    if each_is(types.is_integer) and pa.uint64() not in kinds:
        return pa.int64()
    if each_is(types.is_unsigned_integer):
        return pa.uint64()
    if each_is(types.is_integer, types.is_decimal):
        return pa.decimal256(76, max(getattr(kind, "scale", 0) for kind in kinds))
    if each_is(types.is_integer, types.is_floating):
        # 0.1 is another number in float32 than in float64.
        return pa.float64() if len({kind for kind in kinds if types.is_floating(kind)}) == 1 else None
    return kinds[0] if kinds[0] == kinds[-1] and not types.is_nested(kinds[0]) else None


class _Key:
    """One pair of key columns. It turns the values of either side into positions among the table's distinct ones."""

    def __init__(self, join: Join, pair: list[str], own: RawColumn, table: pa.Table) -> None:
        self.join, (self.name, theirs) = join, pair
        if theirs not in table.column_names:
            near = did_you_mean(theirs, table.column_names)
            raise ConfigurationError(f"The joined table {join} has no column {theirs!r} to join on.{near}")
        if table[theirs].type == pa.string() and own.type.startswith(("timestamp", "date")):
            # JSON and records have no type for times.
            with suppress(DataError):
                table = raw_types.conform(table.select([theirs]), [replace(own, name=theirs)], join.read_options)
        kind = _common_type(raw_types.arrow_type(own), table[theirs].type)
        if kind is None:
            raise DataError(
                f"The key {self.name!r} is {own.type} in the rows, but {table[theirs].type} in the joined table "
                f"{join}, so they cannot match. Give both one type, as with {setting(column_types={theirs: own.type})} "
                "in the join."
            )
        self.kind = kind
        distinct, codes = self._encoded(table[theirs])
        order = np.argsort(distinct) if pair == join.as_of else np.arange(len(distinct))
        self.distinct = pd.Index(distinct[order], dtype=distinct.dtype)
        self.of_table = np.append(np.argsort(order), -1)[codes]

    def _encoded(self, values: pa.ChunkedArray) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The distinct values, and each row's position among them, which is -1 for a null."""
        array = values.combine_chunks()
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else getattr(array, "storage", array)
        if pa.types.is_floating(array.type):
            # Adding zero turns -0.0 into 0.0.
            array = pc.if_else(pc.is_nan(array), None, pc.add(array, pa.scalar(0, array.type)))
        try:
            array = array.cast(self.kind)
        except pa.ArrowException as error:
            raise DataError(f"The key {self.name!r} cannot be compared exactly with {self.join}'s: {error}") from None
        encoded = (array.cast(pa.int64()) if pa.types.is_timestamp(self.kind) else array).dictionary_encode()
        return to_numpy(encoded.dictionary), to_numpy(encoded.indices.fill_null(-1)).astype(np.int64)

    def equal(self, rows: pa.Table) -> NDArray[np.int64]:
        distinct, codes = self._encoded(rows[self.name])
        return np.append(self.distinct.get_indexer(pd.Index(distinct, dtype=distinct.dtype)), -1)[codes]

    def not_later(self, rows: pa.Table) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The position of the last value that is not greater than each row's, and the rows' own values."""
        distinct, codes = self._encoded(rows[self.name])
        positions = np.searchsorted(self.distinct.to_numpy(), distinct, "right") - 1
        return np.append(positions, -1)[codes], np.append(distinct, np.zeros(1, distinct.dtype))[codes]


class Lookup:
    """One join with its table. `raw` has the rows' columns, and those that this join adds."""

    def __init__(self, join: Join, position: int, table: pa.Table, raw: Sequence[RawColumn]) -> None:
        self.join, known = join, {column.name: column for column in raw}
        self._keys = [_Key(join, pair, known[pair[0]], table) for pair in join.on]
        self._time = _Key(join, join.as_of, known[join.as_of[0]], table) if join.as_of else None
        if self._time and not (pa.types.is_timestamp(self._time.kind) or self._time.distinct.dtype.kind in "iuf"):
            raise DataError(
                f"as_of names {self._time.name!r}, which is {known[self._time.name].type}, but must hold times or "
                f"numbers. Give its format, as in {setting(date_formats={self._time.name: '%d/%m/%Y'})}."
            )
        self._per_second = _UNITS_PER_SECOND.get(getattr(self._time and self._time.kind, "unit", ""))
        # Keys are combined one at a time, and numbered anew after each, so that the numbers cannot overflow.
        self._combinations: list[pd.Index] = []
        codes = np.zeros(len(table), np.int64)
        for key in self._keys:
            codes = _combined(codes, key.of_table, len(key.distinct))
            self._combinations.append(pd.Index(np.unique(codes[codes >= 0])))
            codes = self._combinations[-1].get_indexer(codes)
        places = _combined(codes, self._time.of_table, len(self._time.distinct)) if self._time else codes
        self._order = np.argsort(places, kind="stable")[np.count_nonzero(places < 0) :]
        self._places = places[self._order]
        if (twice := np.flatnonzero(np.diff(self._places) == 0)).size:
            (key_values,) = table.select([name for _, name in join.pairs]).take(self._order[twice[:1]]).to_pylist()
            raise DataError(
                f"The joined table {join} has several rows with "
                f"{', '.join(f'{n}={v}' for n, v in key_values.items())}, and {len(twice):,} repeats in all. Each key "
                "may have one row. Remove the repeats, or join on more columns, or with as_of."
            )
        self._values = _values(join, table, [column for column in raw if column.join == position])

    def pace(self) -> tuple[float, float]:
        """The usual seconds from one of a key's rows to the next, and those from the table's first time to its last."""
        if self._time is None or self._per_second is None or not len(self._places):
            return 0, 0
        keys, ranks = np.divmod(self._places, len(self._time.distinct))
        seconds = self._time.distinct.to_numpy()[ranks] / self._per_second
        steps = np.diff(seconds)[np.diff(keys) == 0]
        return float(np.median(steps)) if len(steps) else 0, float(np.ptp(seconds))

    def __call__(self, rows: pa.Table) -> tuple[pa.Table, Ages]:
        """The added columns for each row."""
        codes, ages = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
        for key, combinations in zip(self._keys, self._combinations, strict=True):
            codes = combinations.get_indexer(_combined(codes, key.equal(rows), len(key.distinct)))
        found = codes
        if self._time and len(self._places):
            count, (ranks, times) = len(self._time.distinct), self._time.not_later(rows)
            found = np.searchsorted(self._places, _combined(codes, ranks, count), "right") - 1
            found[self._places[found] // count != codes] = -1
            # A join as of a number has no ages. Its tolerance is in that number's own unit.
            gaps = (times - self._time.distinct.to_numpy()[self._places[found] % count]) / (self._per_second or 1)
            found[gaps > (np.inf if self.join.tolerance is None else self.join.tolerance)] = -1
            ages = gaps.astype(np.int64) if self._per_second else ages
        missing = (found < 0) | (len(self._places) == 0)
        positions = pa.array(np.append(self._order, 0)[np.where(missing, -1, found)], mask=missing)
        return self._values.take(positions), np.where(missing, -1, ages)


def _combined(codes: NDArray[np.int64], more: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return np.where((codes < 0) | (more < 0), -1, codes * count + more)


def _values(join: Join, table: pa.Table, added: list[RawColumn]) -> pa.Table:
    table = table.rename_columns([join.prefix + name for name in table.column_names])
    if absent := [column.name for column in added if column.name not in table.column_names]:
        raise DataError(
            f"The joined table {join} lacks {name_some(map(repr, absent))}, which the model was trained with."
        )
    try:
        return raw_types.conform(table.select([column.name for column in added]), added, join.read_options)
    except DataError as error:
        raise DataError(f"The joined table {join}: {error.message}") from None


def check_names(joins: Sequence[Join], of_source: Sequence[str], added: Sequence[list[RawColumn]]) -> None:
    """A join's keys may come from the source or from an earlier join. Its own columns must have new names."""
    known = set(of_source)
    for join, new in zip(joins, added, strict=True):
        for name in (own for own, _ in join.pairs if own not in known):
            near = did_you_mean(name, known)
            raise ConfigurationError(f"The join with {join} is on {name!r}, which is not a raw column.{near}")
        if not new:
            raise ConfigurationError(f"The joined table {join} has no column but its keys, so it would add nothing.")
        if shared := [column.name for column in new if column.name in known]:
            raise ConfigurationError(
                f"The joined table {join} has {name_some(map(repr, shared), 10)}, as the rows already do. Give the "
                "join a 'prefix' for its columns, or choose them with its read_options['columns']."
            )
        known.update(column.name for column in new)


def count_matches(ages: Ages, join: Join) -> Matches:
    bits = np.frexp(ages[ages >= 0])[1]
    return Matches(len(ages), len(ages) - len(bits), np.bincount(bits).tolist() if join.as_of else [])


class Joins:
    """All joins of a recipe. A table is None where a service could not read it."""

    def __init__(self, joins: Sequence[Join], tables: Sequence[pa.Table | None], raw: Sequence[RawColumn]) -> None:
        self.joins, self._raw = joins, raw
        pairs = enumerate(zip(joins, tables, strict=True))
        self.lookups = [None if table is None else Lookup(join, at, table, raw) for at, (join, table) in pairs]

    def given_in(self, rows: pa.Table, position: int) -> bool:
        """Whether the rows bring all of a join's columns themselves. Only some of them would be a mistake."""
        names = [column.name for column in self._raw if column.join == position]
        absent = [name for name in names if name not in rows.column_names]
        if 0 < len(absent) < len(names):
            raise DataError(
                f"The rows have some columns of the joined table {self.joins[position]}, but not "
                f"{name_some(map(repr, absent))}. Give all of them, or none to have them looked up."
            )
        return not absent

    def __call__(self, rows: pa.Table, *, as_given: bool = False) -> tuple[pa.Table, list[Ages | None]]:
        """The rows with the joined columns. With `as_given`, a join whose columns they have is skipped."""
        found: list[Ages | None] = []
        for position, (join, lookup) in enumerate(zip(self.joins, self.lookups, strict=True)):
            if as_given and self.given_in(rows, position):
                found.append(None)
                continue
            assert lookup is not None
            if absent := [name for name, _ in join.pairs if name not in rows.column_names]:
                raise DataError(f"The rows lack {name_some(map(repr, absent))}, on which they are joined with {join}.")
            added, ages = lookup(rows)
            rows = columns.in_order(self._raw, rows, added)
            found.append(ages)
        return rows, found
