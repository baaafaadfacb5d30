"""The type of a column whose values come in two types: within a file, between raw files, and between shards."""

from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.readers import read_file
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.schema.widening import type_of_numbers, wider_type
from airflow_provider_rayxla.errors import DataError

TEXT, INT, FLOAT = pa.string(), pa.int64(), pa.float64()
MICROS, NANOS, UTC = pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("us", "UTC")
REFUSED = None
LONG_ID = Decimal(2**60 + 1)


@pytest.mark.parametrize(
    ("one", "other", "in_a_file", "between_raw_files", "between_shards"),
    [
        (pa.null(), INT, INT, INT, INT),
        (pa.int8(), INT, INT, INT, INT),
        (INT, FLOAT, FLOAT, FLOAT, FLOAT),
        (INT, TEXT, TEXT, TEXT, REFUSED),
        (pa.bool_(), INT, TEXT, INT, REFUSED),
        (pa.dictionary(pa.int32(), INT), INT, TEXT, INT, REFUSED),
        (pa.date32(), MICROS, MICROS, MICROS, MICROS),
        (MICROS, NANOS, NANOS, NANOS, NANOS),
        (UTC, pa.timestamp("us", "Asia/Tokyo"), TEXT, UTC, REFUSED),
        (UTC, MICROS, TEXT, TEXT, REFUSED),
        (pa.list_(INT, 2), pa.list_(FLOAT, 2), *[pa.list_(FLOAT, 2)] * 3),
        (pa.list_(INT, 2), pa.list_(INT, 3), *[pa.list_(INT)] * 3),
        (pa.list_(INT), INT, TEXT, TEXT, REFUSED),
    ],
    ids=str,
)
def test_the_wider_type_in_either_order(one, other, in_a_file, between_raw_files, between_shards):
    for pair in ((one, other), (other, one)):
        assert wider_type(*pair, text_as_last_resort=True) == in_a_file
        assert wider_type(*pair, text_as_last_resort=True, across_files=True) == between_raw_files
        if between_shards is REFUSED:
            with pytest.raises(pa.ArrowException):
                wider_type(*pair)
        else:
            assert wider_type(*pair) == between_shards


@pytest.mark.parametrize(
    ("one", "other", "wider"), [(INT, FLOAT, TEXT), (INT, pa.int8(), INT), (MICROS, NANOS, MICROS)]
)
def test_exact_values_become_neither_floats_nor_nanoseconds(one, other, wider):
    assert wider_type(one, other, text_as_last_resort=True, exact=True) == wider


@pytest.mark.parametrize(
    ("largest", "alone", "with_fractions"),
    [(2**53, INT, FLOAT), (2**53 + 1, INT, TEXT), (2**63 - 1, INT, TEXT), (2**63, TEXT, TEXT)],
)
def test_csv_and_json_agree_on_long_numbers(tmp_path, largest, alone, with_fractions):
    assert type_of_numbers(largest, with_fractions=False) == alone
    assert type_of_numbers(largest, with_fractions=True) == with_fractions
    for second, wanted in ((1, alone), (0.5, with_fractions)):
        files = {"a.csv": f"v\n{largest}\n{second}\n", "a.jsonl": f'{{"v": {largest}}}\n{{"v": {second}}}\n'}
        for name, content in files.items():
            (tmp_path / name).write_text(content)
            (table,) = read_file(tmp_path / name, name, None, {})
            assert table["v"].type == wanted


def as_raw_files(first, second):
    wider = raw_types.widen(*raw_types.describe(first), *raw_types.describe(second))
    return raw_types.conform(first, [wider], {})


def as_shards(first, second):
    schema = columns.common_schema([("a", first.schema), ("b", second.schema)], optional_columns=False)
    return columns.conform(first, schema)


@pytest.mark.parametrize("widened", [as_raw_files, as_shards])
@pytest.mark.parametrize(
    ("decimals", "floats"),
    [
        ([LONG_ID], [0.5]),
        ([Decimal("12345678.91")], pa.array([0.5], pa.float32())),
        ([[LONG_ID]], [[0.5]]),
        ([{"id": LONG_ID}], [{"id": 0.5}]),
    ],
)
def test_a_float_in_another_file_does_not_round_a_decimal(widened, decimals, floats):
    with pytest.raises(DataError, match="column 'v'"):
        widened(pa.table({"v": decimals}), pa.table({"v": floats}))


@pytest.mark.parametrize("widened", [as_raw_files, as_shards])
def test_prices_become_floats_beside_floats(widened):
    prices = pa.array([Decimal("19.99"), None, Decimal("0.10"), Decimal(0)], pa.decimal128(38, 18))

    table = widened(pa.table({"v": prices}), pa.table({"v": [0.5]}))

    assert table["v"].to_pylist() == pytest.approx([19.99, None, 0.1, 0])


def test_a_model_that_was_trained_on_floats_takes_any_decimal():
    trained = raw_types.describe(pa.table({"v": [0.5]}))

    table = raw_types.conform(pa.table({"v": [Decimal(1) / 3]}), trained, {})

    assert table["v"].to_pylist() == pytest.approx([1 / 3])
