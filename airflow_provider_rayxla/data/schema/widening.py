"""The one rule for the type of a column whose values come in two types.

The same question comes up in three places, which differ only in the arguments of `wider_type`:

| Where                                   | `text_as_last_resort` | `across_files` | `exact`                   |
|-----------------------------------------|-----------------------|----------------|---------------------------|
| Among the values of a CSV or JSON file  | yes                   | no             | from the values           |
| Between the raw files of a dataset      | yes                   | yes            | from `RawColumn.exact`    |
| Between prepared batches or shards      | no                    | no             | unknown, the cast checks  |

The rule decides which rows a file gives, so a change to it needs a new `READER_VERSION`.
"""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema.arrays import is_list, is_number
from airflow_provider_rayxla.protocol.null_forms import EXACT_IN_FLOAT


def wider_type(
    one: pa.DataType,
    other: pa.DataType,
    *,
    text_as_last_resort: bool = False,
    across_files: bool = False,
    exact: bool = False,
) -> pa.DataType:
    """Return the narrowest type that holds the values of both types.

    If there is none, return string with `text_as_last_resort`, and otherwise raise one of Arrow's errors.

    `across_files` overlooks the ways in which two programs may store the same values: as categories or plainly,
    as booleans or as 0 and 1, and in one time zone or another.

    `exact` says that some values are whole numbers that a float would round, or times that lie outside the years
    which nanoseconds can express.
    """
    kinds = _without_storage_differences([one, other]) if across_files else [one, other]
    if exact and all(map(pa.types.is_timestamp, kinds)):
        kinds = [pa.timestamp("us", kind.tz) for kind in kinds]
    try:
        if exact and any(map(pa.types.is_floating, kinds)):
            raise pa.ArrowTypeError("A float would round the column's whole numbers.")
        return _promoted(*kinds)
    except pa.ArrowException:
        if text_as_last_resort:
            return pa.string()
        raise


def _without_storage_differences(kinds: list[pa.DataType]) -> list[pa.DataType]:
    if not all(map(pa.types.is_dictionary, kinds)):
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    if any(map(is_number, kinds)):
        kinds = [pa.int8() if pa.types.is_boolean(kind) else kind for kind in kinds]
    if len({zone for kind in kinds if (zone := getattr(kind, "tz", None))}) > 1:
        kinds = [pa.timestamp(kind.unit, "UTC") for kind in kinds]
    return kinds


def _promoted(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Apply Arrow's type promotion, extended to lists of different sizes and to dates among timestamps."""
    if one == other or pa.types.is_null(other):
        return one
    if is_list(one) and is_list(other):
        size = getattr(one, "list_size", -1)
        items = _promoted(one.value_type, other.value_type)
        return pa.list_(items, size if size == getattr(other, "list_size", -1) else -1)
    if any(map(pa.types.is_date, (one, other))) and any(map(pa.types.is_timestamp, (one, other))):
        return one if pa.types.is_timestamp(one) else other
    schemas = [pa.schema([("column", kind)]) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def type_of_numbers(largest_whole: float, *, with_fractions: bool) -> pa.DataType:
    """Return the type for numbers that are written as text: int64, float64, or string if both would change some."""
    whole = pa.int64() if largest_whole < 2**63 else pa.string()
    if not with_fractions:
        return whole
    return wider_type(whole, pa.float64(), text_as_last_resort=True, exact=largest_whole > EXACT_IN_FLOAT)


def _as_list_of_entries(kind: pa.MapType) -> pa.DataType:
    return pa.list_(pa.struct([kind.key_field, kind.item_field]))


def check_digits_kept(values: pa.Array | pa.ChunkedArray, wider: pa.DataType) -> None:
    """Raise ArrowInvalid if a decimal among the values has more digits than its float in `wider` can hold.

    Arrow refuses a cast that would round an integer, but it rounds a decimal silently.
    """
    if "decimal" not in str(values.type):
        return
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if pa.types.is_map(values.type) and pa.types.is_map(wider):
        check_digits_kept(values.cast(_as_list_of_entries(values.type)), _as_list_of_entries(wider))
    elif is_list(values.type) and is_list(wider):
        check_digits_kept(pc.list_flatten(values), wider.value_type)
    elif pa.types.is_struct(values.type) and pa.types.is_struct(wider):
        for field, child in zip(values.type, values.flatten(), strict=True):
            if field.name in wider.names:
                check_digits_kept(child, wider.field(field.name).type)
    elif pa.types.is_decimal(values.type) and pa.types.is_floating(wider):
        # The digits are kept if the shortest text of the nearest float spells the same number.
        written = values.drop_null().unique().cast(pa.string())
        rounded = written.cast(wider).cast(pa.string())
        for before, after in zip(written.to_pylist(), rounded.to_pylist(), strict=True):
            if Decimal(before) != Decimal(after):
                raise pa.ArrowInvalid(f"The decimal {before} would be rounded to {after}.")
