import numpy as np
import pyarrow as pa
import pytest

from airflow_provider_rayxla.rows.splits import assign, divide, row_hashes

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
