"""Measuring the profile of a table. Each column takes a few passes of NumPy, and the sorting of a sample."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema import raw_types
from airflow_provider_rayxla.data.schema.arrays import is_list, to_numpy
from airflow_provider_rayxla.data.sources.times import instants_in
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT
from airflow_provider_rayxla.protocol.profiles import (
    EMPTY,
    MOST_FREQUENT,
    MOST_HASHES,
    NUMBER,
    OTHER,
    RANKS,
    TEXT,
    TIME,
    ColumnProfile,
    Profile,
)
from airflow_provider_rayxla.protocol.statistics import finite

_SAMPLE_ROWS = 2048
# As in `measuring.py`, a vector up to this length is taken for separate features.
_MOST_FEATURES = 32
# Of longer lists, such as pixels, this many items of each batch are measured.
_MOST_ITEMS = 1 << 16
# Texts are told apart by this many of their first bytes.
_HASHED_BYTES, _KEPT_CHARACTERS = 256, 64
_RANKS = np.array(RANKS)
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


@lru_cache(maxsize=8)
def _sampled(count: int) -> NDArray[np.int64]:
    """One random row of each of equal stretches. Evenly spaced rows could fall in step with the data's own period."""
    edges = np.linspace(0, count, _SAMPLE_ROWS + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _sorted_sample(values: NDArray[Any]) -> NDArray[Any]:
    return np.sort(values if len(values) <= _SAMPLE_ROWS else values[_sampled(len(values))])


def _quantiles(values: NDArray[Any], sample: NDArray[Any]) -> list[float]:
    found: list[float] = sample[np.rint(_RANKS * (len(sample) - 1)).astype(np.int64)].astype(float).tolist()
    if len(sample) < len(values):
        found[0], found[-1] = float(values.min()), float(values.max())
    return found


def _distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which hashes first and takes several times as long."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _smallest(hashes: NDArray[np.uint32]) -> str:
    # If most values differ, four times as many hashes as are needed lie below this limit.
    few = _distinct(hashes[hashes < min(2**32 - 1, 2**34 * MOST_HASHES // len(hashes))])
    few = _distinct(hashes) if len(few) < MOST_HASHES else few
    return base64.b64encode(few[:MOST_HASHES].astype("<u4").tobytes()).decode()


def _hashed(bits: NDArray[np.uint64]) -> NDArray[np.uint32]:
    mixed = bits >> np.uint64(29)
    mixed ^= bits
    mixed ^= np.uint64(0x9E3779B97F4A7C15)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0x94D049BB133111EB)
    return (mixed >> np.uint64(32)).astype(np.uint32)


def _most_frequent(counts: NDArray[Any], least: float) -> tuple[NDArray[np.int64], int]:
    """The positions of the counts to keep, and the largest of the others."""
    order = np.argsort(-counts, kind="stable")[: MOST_FREQUENT + 1]
    kept = (
        order[:MOST_FREQUENT]
        if len(counts) <= MOST_FREQUENT
        else order[:MOST_FREQUENT][counts[order[:MOST_FREQUENT]] >= least]
    )
    return kept, int(counts[order[len(kept)]]) if len(kept) < len(order) else 0


def _of_numbers(type: str, kind: str, total: int, values: NDArray[Any]) -> ColumnProfile:
    exact = values.astype(np.float64)
    if values.dtype.kind == "f" and not np.isfinite(exact.sum()):
        values = exact = exact[np.isfinite(exact)]
    if not len(values):
        return ColumnProfile(type, EMPTY, total, total)
    sample = _sorted_sample(values)
    quantiles = _quantiles(values, sample)
    # 7 and 7.0 get one hash. Adding zero turns -0.0 into 0.0.
    is_long = values.dtype.kind in "iu" and max(-quantiles[0], quantiles[-1]) > EXACT_IN_FLOAT
    hashes = _hashed((values if is_long else exact + 0.0).view(np.uint64))
    starts = np.flatnonzero(np.concatenate([[True], sample[1:] != sample[:-1], [True]]))
    counts, scale = starts[1:] - starts[:-1], len(values) / len(sample)
    kept, others = _most_frequent(counts, max(2, len(sample) / 50)) if kind == NUMBER else (starts[:0], len(sample))
    pairs = zip(sample[starts[kept]].tolist(), counts[kept].tolist(), strict=True)
    mean = quantiles[0] if quantiles[0] == quantiles[-1] else float(exact.sum() / len(exact))
    exact -= mean
    return ColumnProfile(
        type,
        kind,
        total,
        total - len(values),
        quantiles,
        finite(mean),
        finite(float(np.sqrt(np.einsum("i,i", exact, exact) / len(exact)))),
        {f"{value:.7g}" if value % 1 else str(int(value)): round(count * scale) for value, count in pairs},
        round(others * scale),
        _smallest(hashes),
        int(hashes.sum(dtype=np.uint64)) % 2**48,
        len(counts) == len(sample) and kind == NUMBER and not (sample % 1).any(),
    )


def _of_text(type: str, total: int, values: pa.Array) -> ColumnProfile:
    lengths = to_numpy(pc.binary_length(values))
    quantiles = _quantiles(lengths, _sorted_sample(lengths))
    values = values.cast(pa.large_binary())
    counted = (pc.binary_slice(values, 0, _HASHED_BYTES) if quantiles[-1] > _HASHED_BYTES else values).value_counts()
    words, counts = to_numpy(counted.field(0)), to_numpy(counted.field(1))
    hashes = (pd.util.hash_array(words, categorize=False) >> np.uint64(32)).astype(np.uint32)
    kept, others = _most_frequent(counts, 2)
    frequent = {words[at].decode(errors="replace")[:_KEPT_CHARACTERS]: int(counts[at]) for at in kept[::-1]}
    checksum = int((hashes.astype(np.uint64) * counts.astype(np.uint64)).sum()) % 2**48
    rest = frequent, others, _smallest(hashes), checksum
    return ColumnProfile(type, TEXT, total, total - len(values), quantiles, None, None, *rest)


def _as_own_type(values: pa.Array, own: RawColumn | None) -> pa.Array:
    """Undo the conversion to text that another file made necessary, and read ISO text as times."""
    with suppress(pa.ArrowException, DataError):
        if own and not own.is_text and own.type != "null":
            return values.cast(raw_types.arrow_type(own))
        if _ISO.match(values[0].as_py()):
            return instants_in(values, "", "").cast(pa.timestamp("us")).drop_null()
    return values


def _of_column(values: pa.Array, own: RawColumn | None) -> ColumnProfile:
    type, total, types = own.type if own else str(values.type), len(values), pa.types
    values = values.dictionary_decode() if types.is_dictionary(values.type) else values
    if values.null_count == total:
        return ColumnProfile(type, EMPTY, total, total)
    values = values.drop_null() if values.null_count else values
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        values = _as_own_type(values.cast(pa.large_string()), own)
    kind = values.type
    if kind == pa.large_string():
        return _of_text(type, total, values)
    if types.is_timestamp(kind) or types.is_date(kind):
        return _of_numbers(type, TIME, total, to_numpy(instants_in(values, "", "")) / 1e6)
    if types.is_duration(kind):
        values = values.cast(pa.duration("us"), safe=False).cast(pa.int64())
    elif types.is_decimal(kind) or types.is_boolean(kind):
        values = values.cast(pa.float64(), safe=False)
    if types.is_integer(values.type) or types.is_floating(values.type):
        return _of_numbers(type, NUMBER, total, to_numpy(values))
    quantiles = []
    if is_list(kind) or types.is_binary(kind) or types.is_large_binary(kind):
        lengths = to_numpy(pc.list_value_length(values) if is_list(kind) else pc.binary_length(values))
        quantiles = _quantiles(lengths, _sorted_sample(lengths))
    return ColumnProfile(type, OTHER, total, total - len(values), quantiles)


def _leaves(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A struct stands for its fields. A list of numbers also gives its items: each position's, if it is short."""
    kind = values.type
    if pa.types.is_struct(kind) and kind.num_fields:
        for field, inner in zip(kind, values.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", inner)
        return
    yield name, values
    items = values
    while is_list(items.type):
        items = items.flatten()
    if items is not values and len(items) and (pa.types.is_floating(items.type) or pa.types.is_integer(items.type)):
        size = kind.list_size if pa.types.is_fixed_size_list(kind) and kind.value_type == items.type else 0
        if 0 < size <= _MOST_FEATURES:
            yield from ((f"{name}[{at}]", items[at::size]) for at in range(size))
        else:
            yield f"{name}[]", items[:_MOST_ITEMS]


def profile_of(table: pa.Table, own: Mapping[str, RawColumn] | None = None) -> Profile:
    """`own` has the types that the columns have in their own file, where the dataset's may be wider."""
    pairs = zip(table.column_names, table.columns, strict=True)
    leaves = (
        leaf
        for name, values in pairs
        for leaf in _leaves(name, values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())
    )
    with np.errstate(all="ignore"):
        return Profile(len(table), {name: _of_column(values, (own or {}).get(name)) for name, values in leaves})
