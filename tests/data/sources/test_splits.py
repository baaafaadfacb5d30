from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.sources.splits import assign, divide, row_hashes

SHARES = {"train": 0.8, "val": 0.1, "test": 0.1}


def table(seed, rows=20_000):
    chance = np.random.default_rng(seed)
    return pa.table(
        {
            "id": np.arange(rows),
            "user": [f"u{n}" for n in chance.integers(0, 3000, rows)],
            "x": chance.normal(size=rows),
        }
    )


def split_rows(rows, shares, by):
    return divide(rows, shares, assign(rows, shares, by))


def ids(pieces):
    return {name: set(piece["id"].to_pylist()) for name, piece in pieces.items()}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("by", [[], ["id"]])
def test_splits_have_their_shares_and_a_row_keeps_its_split_in_any_company(seed, by):
    whole = table(seed)
    chosen = np.random.default_rng(seed).permutation(len(whole))[:500]

    full = ids(split_rows(whole, SHARES, by))
    some = ids(split_rows(whole.take(chosen).select(["x", "user", "id"]), dict(reversed(SHARES.items())), by))

    assert {name: len(rows) / len(whole) for name, rows in full.items()} == pytest.approx(SHARES, abs=0.012)
    assert sum(map(len, full.values())) == len(whole)
    assert all(some[name] <= full[name] for name in SHARES)


def test_rows_with_one_key_share_a_split():
    users = [set(piece["user"].to_pylist()) for piece in split_rows(table(0), SHARES, ["user"]).values()]

    assert sum(map(len, users)) == len(set.union(*users))


@pytest.mark.parametrize(
    "forms",
    [
        [
            pa.array([7]),
            pa.array([7.0]),
            pa.array(["7"]),
            pa.array([7], pa.uint8()),
            pa.array(["7"]).dictionary_encode(),
        ],
        [pa.array([None]), pa.array([None], pa.string()), pa.array([float("nan")])],
        [pa.array([1], pa.timestamp("s")), pa.array([10**9], pa.timestamp("ns"))],
        [pa.array([[1, 2]]), pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2))],
    ],
)
def test_a_value_hashes_alike_whatever_type_its_file_gave_the_column(forms):
    assert len({row_hashes(pa.table({"key": form}), []).item() for form in forms}) == 1


def test_the_hash_is_part_of_the_stored_format():
    rows = pa.table({"a": [1, 2], "b": ["x", "007"], "c": [0.5, None], "d": [b"\0", b""], "e": [[1], [2, 3]]})

    assert row_hashes(rows, []).tolist() == [6807098513462744885, 4107515802708719131]


KINDS = {
    "int64": pa.array([7, -1, 2**62 + 1]),
    "uint64": pa.array([7, 2**63 + 1], pa.uint64()),
    "long ids as text": pa.array([str(2**62 + 1), str(2**63 + 1), "9" * 30]),
    "typed text": pa.array(["1.5", "2024-01-31", "2024-01-31T10:00:00Z", "true", "NA", "007", "guest"]),
    "categories": pa.array([str(2**62 + 1), "x"]).dictionary_encode(),
    "whole decimals": pa.array([Decimal(7), Decimal(2**62 + 1), Decimal(10**30)], pa.decimal128(38, 0)),
    "decimals": pa.array([Decimal("0.1"), Decimal("1234.56")], pa.decimal128(38, 18)),
    "floats": pa.array([0.1, 7.0, 1e19, 1e30, float("inf")]),
    "float32": pa.array([0.1], pa.float32()),
    "flags": pa.array([True, False]),
    "dates": pa.array([date(2024, 1, 31)]),
    "timestamps": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "UTC")),
    "durations": pa.array([5], pa.duration("s")),
    "binary": pa.array([b"7", b"\xff"]),
    "uuid": pa.array([bytes(range(16))], pa.uuid()),
    "structs": pa.array([{"b": 1, "a": "x"}]),
    "lists": pa.array([[str(2**62 + 1)], []]),
}
# The last digits of the sum of each column's hashes in release 0.2, without and with `typed_text`.
RELEASED = {
    "int64": [942897507, 942897507],
    "uint64": [305909389, 305909389],
    "long ids as text": [815660381, 815660381],
    "typed text": [111773203, 51533643],
    "categories": [160927432, 160927432],
    "whole decimals": [930883656, 930883656],
    "decimals": [8831353, 8831353],
    "floats": [471076940, 471076940],
    "float32": [937523489, 937523489],
    "flags": [666819953, 666819953],
    "dates": [323930901, 323930901],
    "timestamps": [958856127, 958856127],
    "durations": [372495822, 372495822],
    "binary": [287577666, 287577666],
    "uuid": [422308317, 422308317],
    "structs": [173735824, 173735824],
    "lists": [715670904, 715670904],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_that_has_one_type_in_all_files_keeps_its_released_hashes(kind):
    hashes = [row_hashes(pa.table({"key": KINDS[kind]}), ["key"], typed_text=typed) for typed in (False, True)]

    assert [some.sum() % 10**9 for some in hashes] == RELEASED[kind]


BIG = 2**62 + 1
NOON = datetime(2024, 1, 31, 12)


def decimals(text, *scales):
    return [pa.array([Decimal(text)], pa.decimal128(38, scale)) for scale in scales]


def texts(*words):
    kinds = (pa.string(), pa.large_string(), pa.string_view(), pa.binary())
    arrays = [pa.array([word]).cast(kind) for word in words for kind in kinds]
    return [*arrays, arrays[0].dictionary_encode()]


# The first form of each value is one whose released hash must stay.
EQUAL = {
    "long id": [pa.array([BIG]), pa.array([BIG], pa.uint64()), *decimals(BIG, 0, 9), *texts(f"{BIG}", f"{BIG}.0")],
    "negative": [pa.array([-BIG]), *decimals(-BIG, 0), *texts(f"{-BIG}")],
    "unsigned": [pa.array([10**19], pa.uint64()), pa.array([1e19]), *decimals(10**19, 0), *texts(f"{10**19}", "1e+19")],
    "beyond 64 bits": [*texts(f"{10**30 + 1}"), *decimals(10**30 + 1, 0, 5)],
    "seven": [pa.array([7]), pa.array([7.0]), *decimals(7, 0, 30), *texts("7", "+7", "7.", "7.00", "0.7e1")],
    "zero": [pa.array([0]), pa.array([-0.0]), pa.array([False]), *decimals(0, 0, 20), *texts("-0", "FALSE")],
    "fraction": [pa.array([1234.56]), *decimals("1234.56", 2, 7, 18, 30), *texts("1234.56", "1234.560")],
    "tiny": [pa.array([7e-10]), *decimals("7e-10", 10, 25), *texts("7e-10")],
    "infinity": [pa.array([float("inf")]), *texts("inf")],
    "day": [pa.array([NOON.date()]), pa.array([NOON.date()], pa.date64()), *texts("2024-01-31", "2024-01-31 00:00")],
    "time": [
        *(pa.array([NOON], pa.timestamp(unit, zone)) for unit in ("s", "ns") for zone in (None, "Asia/Tokyo")),
        *texts("2024-01-31T12:00", "2024-01-31 12:00:00.000000000", "2024-01-31 21:00:00.000000000+0900"),
    ],
    "duration": [pa.array([5], pa.duration("s")), pa.array([5 * 10**9], pa.duration("ns"))],
    "code": texts("007"),
    "phone number": texts("+4915112345678"),
    "bytes": [pa.array([b"\xff" * 16], kind) for kind in (pa.binary(), pa.binary(16), pa.uuid())],
    "list": [pa.array([[BIG, None]]), pa.array([[str(BIG), None]], pa.list_(pa.string(), 2))],
    "null": [pa.array([None]), pa.array([None], pa.decimal128(9, 2)), pa.array([None], pa.binary()), *texts("NA")],
}


def key_hash(form, **options):
    return row_hashes(pa.table({"key": form}), ["key"], **options).item()


@pytest.mark.parametrize("value", EQUAL)
@pytest.mark.parametrize("typed_text", [False, True])
def test_in_a_mixed_column_equal_values_hash_alike_in_every_type(value, typed_text):
    forms = EQUAL[value]

    assert {key_hash(form, typed_text=typed_text, mixed=["key"]) for form in forms} == {key_hash(forms[0])}


def test_in_a_mixed_column_different_values_hash_differently():
    forms = [some[0] for some in EQUAL.values()] + [pa.array([str(n)]) for n in (BIG + 1, 10**30 + 2)]

    assert len({key_hash(form, mixed=["key"]) for form in forms}) == len(forms)


def test_in_a_mixed_column_nested_values_hash_by_their_items():
    structs = [{"a": 7, "b": [BIG]}, {"b": [str(BIG)], "a": 7.0, "new": None}, {"a": 8, "b": [BIG]}]
    maps = [pa.array([[("k", item)]], pa.map_(pa.string(), pa.scalar(item).type)) for item in (7, 7.0, 8)]

    for forms in ([pa.array([value]) for value in structs], maps):
        one, equal, other = (key_hash(form, mixed=["key"]) for form in forms)
        assert one == equal != other


def test_in_a_whole_row_only_the_long_numbers_of_a_mixed_column_go_by_value():
    def row_hash(form, mixed):
        return row_hashes(pa.table({"key": form}), [], mixed=mixed).item()

    long_ids = [pa.array([str(BIG)]), *decimals(BIG, 0, 3)]
    others = [pa.array(["1.5"]), pa.array([{"a": 1}]), *decimals("0.1", 18)]
    assert {row_hash(form, ["key"]) for form in long_ids} == {row_hash(pa.array([BIG]), [])}
    assert [row_hash(form, ["key"]) for form in others] == [row_hash(form, []) for form in others]
