"""Assigning each row to a split by a hash of its values, so that it stays there when other rows come and go.

The hash of each type is part of the stored format, since models were trained on the rows that it chose. It does not
give all equal values the same hash: a 19-digit id hashes differently as an integer, as text and as a decimal. So a
column whose files have such different types is marked `mixed`, and is hashed with `by_value` instead. Integers, floats,
booleans and times hash the same both ways, so their rows never move.

`_hash_kind` in `schema/raw_types.py` says which types hash alike, and must agree with this module.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_provider_rayxla.data.schema.arrays import is_list
from airflow_provider_rayxla.data.schema.text_columns import null_words
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT

Hashes = NDArray[np.uint64]
Places = NDArray[np.uint16]

_WHOLE_NUMBER = r"^(0|-?[1-9][0-9]{0,17})$"
# One stray word makes a whole column text. These patterns find the values that would otherwise have been floats, times
# or booleans, so that they can be hashed as such.
_TYPED_TEXT = {
    r"^-?[0-9]{1,15}\.[0-9]+([eE][-+]?[0-9]{1,2})?$": pa.float64(),
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?)?$": pa.timestamp("us"),
    r"^[0-9-]{10}[T ][0-9:]{5,8}(\.[0-9]{1,6})?(Z|[-+][0-9:]{2,5})$": pa.timestamp("us", "UTC"),
    r"^(?i:true|false)$": pa.bool_(),
}
# Numbers as a file may spell them. 007, +4915112345678 and 12e345 are codes, as they are to the readers.
_NUMBER = r"^(?i:[-+]?((0|[1-9][0-9]{0,99})(\.[0-9]{0,99})?|\.[0-9]{1,99})(e[-+][0-9]{1,3}|e[0-9]{1,2})?|[-+]?inf)$"
_PHONE_NUMBER = r"^\+[0-9]{8,}$"
_LONG_NUMBER = r"^-?[1-9][0-9]{18,19}$"
_NANOSECONDS = r"(:[0-9]{2}\.[0-9]{6})[0-9]{1,3}(Z|[-+][0-9:]{2,5})?$"
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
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


def _of_typed_text(column: pa.Array) -> Hashes:
    encoded = column.fill_null("").dictionary_encode()
    words = encoded.dictionary
    hashes = np.where(pc.is_in(words, pa.array(null_words({}), words.type)), _NULL, _of_text(words))
    for pattern, kind in _TYPED_TEXT.items():
        typed = np.flatnonzero(pc.match_substring_regex(words, pattern))
        try:
            hashes[typed] = _of_values(words.take(typed).cast(kind))
        except pa.ArrowInvalid:
            # Some value, such as 30 February, cannot be cast. Cast them one by one, so that the others keep their
            # hashes.
            for index in typed:
                with suppress(pa.ArrowInvalid):
                    hashes[index] = _of_values(words.slice(index, 1).cast(kind))[0]
    return hashes[encoded.indices.to_numpy()]  # type: ignore[no-any-return]


def _of_lists(column: pa.Array, of_items: Callable[[pa.Array], Hashes]) -> Hashes:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    positions = (np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)).astype(np.uint64)
    items = _mix(of_items(pc.list_flatten(column)) ^ _mix(positions + np.uint64(1)))
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items, dtype=np.uint64)])
    return totals[ends] - totals[ends - lengths]  # type: ignore[no-any-return]


def _of_values(column: Any) -> Hashes:
    """Hash each value so that the column's type usually does not matter: 7, 7.0 and "7" get the same hash."""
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
    elif is_list(kind):
        hashes = _of_lists(column, _of_values)
    else:
        hashes = _of_bytes([v if isinstance(v, bytes) else repr(v).encode() for v in column.to_pylist()])
    return np.where(column.is_null().to_numpy(zero_copy_only=False), _NULL, hashes) if column.null_count else hashes


def _of_number(number: Decimal) -> int:
    """Hash a number as the equal 64-bit integer or float is hashed. A longer integer is hashed as its text is."""
    if not number.is_finite() or number != number.to_integral_value():
        fraction = float(number)
        return _of_number(Decimal(fraction)) if fraction.is_integer() else int(np.float64(fraction).view(np.uint64))
    whole = int(number)
    return whole % 2**64 if -(2**63) <= whole < 2**64 else int(_of_bytes([str(whole).encode()])[0])


def _with_numbers(hashes: Hashes, values: pa.Array, chosen: pa.Array) -> Hashes:
    """Replace the hashes of the `chosen` values by those of the exact numbers that they hold."""
    chosen = chosen.fill_null(False)
    encoded = values.filter(chosen).dictionary_encode()
    # Text with an exponent was written from a float, so it is read as one.
    numbers = (float(v) if isinstance(v, str) and "e" in v.lower() else v for v in encoded.dictionary.to_pylist())
    exact = np.array([_of_number(Decimal(number)) for number in numbers], np.uint64)
    hashes = hashes.copy()
    hashes[chosen.to_numpy(zero_copy_only=False)] = exact[encoded.indices.to_numpy()]
    return hashes


def _plain(column: Any) -> pa.Array:
    """Strip the values of their encoding: chunks, categories, or an extension type such as UUID."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    column = getattr(column, "storage", column)
    return column.cast(pa.large_string()) if column.type in _TEXT else column


def _text_by_value(text: pa.Array) -> Hashes:
    # Times are hashed to the microsecond.
    is_time = pc.match_substring_regex(text, r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ]")
    hashes = _of_typed_text(pc.if_else(is_time, pc.replace_substring_regex(text, _NANOSECONDS, r"\1\2"), text))
    others = pc.match_substring_regex(text, f"{_WHOLE_NUMBER}|{_PHONE_NUMBER}")
    return _with_numbers(hashes, text, pc.and_not(pc.match_substring_regex(text, _NUMBER), others))


def _binary_by_value(column: pa.Array) -> Hashes:
    """Hash bytes. Those that are valid UTF-8 get the hash of their text."""
    values = column.to_pylist()
    text = pa.array([(value or b"").decode(errors="replace") for value in values], pa.large_string())
    is_text = pc.equal(text.cast(pa.large_binary()), column.cast(pa.large_binary())).fill_null(False)
    return np.where(is_text, _text_by_value(text), _of_values(column))


def _of_fields(fields: Iterable[tuple[str, Hashes]], count: int) -> Hashes:
    """Combine the hashes of named fields, whatever their order. A null counts as an absent field, as in JSON."""
    total = np.zeros(count, np.uint64)
    for name, values in fields:
        total += np.where(values == _NULL, np.uint64(0), _mix(_mix(values) ^ _of_bytes([name.encode()])))
    return total


def by_value(values: Any) -> Hashes:
    """Hash values so that equal ones get equal hashes, whatever their types."""
    column, types = _plain(values), pa.types
    kind = column.type
    if kind in _TEXT:
        hashes = _text_by_value(column)
    elif types.is_decimal(kind):
        hashes = _with_numbers(np.zeros(len(column), np.uint64), column, column.is_valid())
    elif types.is_floating(kind):
        column = column.cast(pa.float64())
        hashes = _with_numbers(_of_floats(column), column, pc.greater_equal(pc.abs(column), 2.0**63))
    elif kind in (pa.binary(), pa.large_binary()) or types.is_fixed_size_binary(kind):
        hashes = _binary_by_value(column)
    elif types.is_duration(kind):
        hashes = _of_values(column.cast(pa.duration("us"), safe=False))
    elif types.is_struct(kind):
        hashes = _of_fields(zip(kind.names, map(by_value, column.flatten()), strict=True), len(column))
    elif types.is_map(kind):
        hashes = by_value(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif is_list(kind):
        hashes = _of_lists(column, by_value)
    else:
        return _of_values(column)
    return np.where(column.is_null(), _NULL, hashes)


def _with_long_numbers(hashes: Hashes, values: pa.ChunkedArray) -> Hashes:
    """Correct the hashes of long integers in text and decimal columns to those that an integer column gives."""
    column = _plain(values)
    if column.type in _TEXT:
        return _with_numbers(hashes, column, pc.match_substring_regex(column, _LONG_NUMBER))
    if pa.types.is_decimal(column.type):
        magnitudes = pc.abs(column.cast(pa.float64()))
        return _with_numbers(hashes, column, pc.greater_equal(magnitudes, float(EXACT_IN_FLOAT)))
    return hashes


def row_hashes(
    table: pa.Table, columns: Sequence[str], *, typed_text: bool = False, mixed: Collection[str] = ()
) -> Hashes:
    """Hash each row's `columns`, or the whole row if none is named.

    With `typed_text`, the text "1.5" hashes as the number 1.5, and likewise for dates and booleans. The splits of
    format 1 were made without it.

    A `mixed` column that is named in `columns` is hashed by value. When the whole row is hashed, that applies only to
    its long integers. Otherwise one file with another type for any column, such as a new nested key, would move every
    row of the dataset.
    """

    present, mixed = set(table.column_names), set(mixed)

    def of_column(name: str) -> Hashes:
        if name not in present:
            near = did_you_mean(name, table.column_names)
            raise ConfigurationError(f"split_hash_by names {name!r}, which is not a column of the raw rows.{near}")
        values = table[name]
        if name in mixed and columns:
            return by_value(values)
        is_text = values.type in (pa.string(), pa.large_string())
        hashes = _of_typed_text(values.combine_chunks()) if typed_text and is_text else _of_values(values)
        return _with_long_numbers(hashes, values) if name in mixed else hashes

    return _mix(_of_fields(((name, of_column(name)) for name in columns or table.column_names), len(table)))


def assign(
    table: pa.Table,
    fractions: Mapping[str, float],
    columns: Sequence[str],
    *,
    typed_text: bool = False,
    mixed: Collection[str] = (),
) -> Places:
    """Return each row's split, as an index into the sorted split names. They divide the hash range in that order."""
    edges = np.cumsum([fractions[name] for name in sorted(fractions)])[:-1]
    shares = (row_hashes(table, columns, typed_text=typed_text, mixed=mixed) >> np.uint64(11)) / 2.0**53
    return np.searchsorted(edges, shares, side="right").astype(np.uint16)


def divide(table: pa.Table, fractions: Mapping[str, float], places: Places) -> dict[str, pa.Table]:
    return {name: table.filter(pa.array(places == place)) for place, name in enumerate(sorted(fractions))}
