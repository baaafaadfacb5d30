"""A row's split, from a hash of its values alone: it never moves when other rows or files come and go."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.rows.readers.column_types import null_words

Hashes = NDArray[np.uint64]
Places = NDArray[np.uint16]

_WHOLE_NUMBER = r"^(0|-?[1-9][0-9]{0,17})$"
# What a file without a stray word would have read as a fraction, a date, a flag or a null.
_TYPED_TEXT = {
    r"^-?[0-9]{1,15}\.[0-9]+([eE][-+]?[0-9]{1,2})?$": pa.float64(),
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?)?$": pa.timestamp("us"),
    r"^[0-9-]{10}[T ][0-9:]{5,8}(\.[0-9]{1,6})?(Z|[-+][0-9:]{2,5})$": pa.timestamp("us", "UTC"),
    r"^(?i:true|false)$": pa.bool_(),
}
_NULL = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: Hashes) -> Hashes:
    """The finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _of_bytes(values: Sequence[bytes]) -> Hashes:
    return np.frombuffer(b"".join(hashlib.blake2b(value, digest_size=8).digest() for value in values), "<u8").copy()


def _of_floats(column: pa.Array) -> Hashes:
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    return np.where(np.isnan(values), _NULL, np.where(whole == values, whole.view(np.uint64), values.view(np.uint64)))


def _of_text(column: pa.Array) -> Hashes:
    encoded = column.fill_null("").dictionary_encode()
    words = encoded.dictionary
    hashes = _of_bytes(words.cast(pa.large_binary()).to_pylist())
    numeric = pc.match_substring_regex(words, _WHOLE_NUMBER)
    hashes[numeric.to_numpy(zero_copy_only=False)] = words.filter(numeric).cast(pa.int64()).to_numpy().view(np.uint64)
    return hashes[encoded.indices.to_numpy()]  # type: ignore[no-any-return]


def _of_typed_text(column: pa.ChunkedArray) -> Hashes:
    encoded = column.combine_chunks().fill_null("").dictionary_encode()
    words = encoded.dictionary
    hashes = np.where(pc.is_in(words, pa.array(null_words({}), words.type)), _NULL, _of_text(words))
    for pattern, kind in _TYPED_TEXT.items():
        typed = np.flatnonzero(pc.match_substring_regex(words, pattern))
        try:
            hashes[typed] = _of_values(words.take(typed).cast(kind))
        except pa.ArrowInvalid:
            # A day that is not in the calendar must not move the other rows.
            for index in typed:
                with suppress(pa.ArrowInvalid):
                    hashes[index] = _of_values(words.slice(index, 1).cast(kind))[0]
    return hashes[encoded.indices.to_numpy()]  # type: ignore[no-any-return]


def _of_lists(column: pa.Array) -> Hashes:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    positions = (np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)).astype(np.uint64)
    items = _mix(_of_values(pc.list_flatten(column)) ^ _mix(positions + np.uint64(1)))
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items, dtype=np.uint64)])
    return totals[ends] - totals[ends - lengths]  # type: ignore[no-any-return]


def _of_values(column: Any) -> Hashes:
    """Equal for equal values, whatever type a file's other rows gave the column: 7, 7.0 and "7" are one value."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind, types = column.type, pa.types
    if types.is_integer(kind) or types.is_boolean(kind):
        hashes = column.cast(pa.int64(), safe=False).fill_null(0).to_numpy().view(np.uint64)
    elif types.is_floating(kind) or types.is_decimal(kind):
        hashes = _of_floats(column)
    elif types.is_timestamp(kind) or types.is_date(kind):
        micros = column.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False)
        hashes = micros.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    elif types.is_string(kind) or types.is_large_string(kind):
        hashes = _of_text(column)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        hashes = _of_lists(column)
    else:
        hashes = _of_bytes([v if isinstance(v, bytes) else repr(v).encode() for v in column.to_pylist()])
    return np.where(column.is_null().to_numpy(zero_copy_only=False), _NULL, hashes) if column.null_count else hashes


def row_hashes(table: pa.Table, columns: Sequence[str], *, typed_text: bool = False) -> Hashes:
    """Independent of the columns' order. A null counts as no column at all, as it does in JSON.

    With `typed_text`, "1.5" is 1.5 too, and likewise for dates and flags. Format 1's splits were made without.
    """
    total = np.zeros(len(table), np.uint64)
    for name in columns or table.column_names:
        if name not in table.column_names:
            near = did_you_mean(name, table.column_names)
            raise ConfigurationError(f"split_hash_by names {name!r}, which is not a column of the raw rows.{near}")
        is_text = table[name].type in (pa.string(), pa.large_string())
        values = _of_typed_text(table[name]) if typed_text and is_text else _of_values(table[name])
        total += np.where(values == _NULL, np.uint64(0), _mix(_mix(values) ^ _of_bytes([name.encode()])))
    return _mix(total)


def assign(
    table: pa.Table, fractions: Mapping[str, float], columns: Sequence[str], *, typed_text: bool = False
) -> Places:
    """Each row's split, by its place among the sorted names. They share the hash range in that order."""
    edges = np.cumsum([fractions[name] for name in sorted(fractions)])[:-1]
    shares = (row_hashes(table, columns, typed_text=typed_text) >> np.uint64(11)) / 2.0**53
    return np.searchsorted(edges, shares, side="right").astype(np.uint16)


def divide(table: pa.Table, fractions: Mapping[str, float], places: Places) -> dict[str, pa.Table]:
    return {name: table.filter(pa.array(places == place)) for place, name in enumerate(sorted(fractions))}
