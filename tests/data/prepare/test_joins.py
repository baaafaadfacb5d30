"""`joins`, against pandas on the whole tables."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.prepare.joins import Joins
from airflow_provider_rayxla.data.schema import raw_types
from airflow_provider_rayxla.data.sources import joined_tables
from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.errors import ConfigurationError, DataError
from airflow_provider_rayxla.protocol import joins as limits
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.joins import Join, JoinFacts, Matches
from tests.support import trips
from tests.support.data import write_files
from tests.support.trips import all_rows, assert_same, upload, upload_days

pytestmark = [pytest.mark.directory_store, pytest.mark.slow]

PLANES = pd.DataFrame({"plane": [f"N{n}" for n in range(20)], "seats": np.arange(20) * 10, "maker": list("ab") * 10})


def joined(rows, table, on=("k",), as_of=None, tolerance=None):
    rows, table = pa.table(rows), pa.table(table)
    join = Join(["table"], [[name, name] for name in on], as_of and [as_of, as_of], tolerance)
    raw = [*raw_types.describe(rows), RawColumn("v", "int64", nulls=True, join=0)]
    return Joins([join], [table], raw)(rows)[0]["v"].to_pylist()


@pytest.mark.parametrize("seed", range(30))
def test_keys_and_times_match_as_in_pandas(seed):
    chance = np.random.default_rng(seed)

    def frame(count):
        keys = {"k": chance.choice(list("abcd"), count), "n": chance.integers(0, 3, count)}
        return pd.DataFrame({**keys, "t": trips.START + pd.to_timedelta(chance.integers(0, 30, count), unit="s")})

    on, rows = [[], ["k"], ["k", "n"]][seed % 3], frame(200).sort_values("t")
    table = frame(chance.integers(1, 60)).drop_duplicates([*on, "t"]).assign(v=lambda f: f.index)[[*on, "t", "v"]]
    tolerance = [None, 3][seed % 2]
    limit = tolerance and pd.Timedelta(seconds=tolerance)

    exact = rows.merge(table, "left", [*on, "t"]).v
    latest = pd.merge_asof(rows, table.sort_values("t"), on="t", by=on or None, tolerance=limit).v

    np.testing.assert_array_equal(np.array(joined(rows, table, [*on, "t"]), float), exact)
    np.testing.assert_array_equal(np.array(joined(rows, table, on, "t", tolerance), float), latest)


@pytest.mark.parametrize(
    ("own", "theirs", "expected"),
    [
        ([2**60 + 1, 2**60, None], [2**60, None], [None, 0, None]),
        (pa.array([1, 2], pa.int8()), [2.0, 1.5], [None, 0]),
        ([-0.0, float("nan")], [0.0, float("nan")], [0, None]),
        (pa.array([2**63 + 1, 1], pa.uint64()), [1, -1], [None, 0]),
        ([Decimal("1.50"), Decimal("2.00")], [2, 1], [None, 0]),
        ([date(2026, 1, 2), date(2026, 1, 1)], [datetime(2026, 1, 1), datetime(2026, 1, 2, 5)], [None, 0]),
        (pa.array([0, 1], pa.timestamp("s", "UTC")), pa.array([10**9, 1], pa.timestamp("ns", "+02:00")), [None, 0]),
        (pa.array(["b", "a"]).dictionary_encode(), pa.array(["a", "B"], pa.large_string()), [None, 0]),
        ([datetime(2026, 1, 2), datetime(2026, 1, 1)], ["2026-01-01T00:00:00", None], [None, 0]),
        ([True, False], [False, None], [None, 0]),
        (pa.nulls(2), ["a", "b"], [None, None]),
        (["a", "b"], pa.nulls(2), [None, None]),
    ],
)
def test_equal_values_of_other_types_match_and_nulls_never_do(own, theirs, expected):
    assert joined({"k": own}, {"k": theirs, "v": [0, 1]}) == expected


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        ([7], ["7"]),
        ([date(2026, 1, 1)], [20260101]),
        (pa.array([0], pa.timestamp("s")), pa.array([0], pa.timestamp("s", "UTC"))),
        (pa.array([0.1], pa.float32()), [0.1]),
        ([2**60 + 1], [2.0**60]),
    ],
)
def test_keys_whose_types_cannot_match_are_refused(own, theirs):
    with pytest.raises(DataError, match=r"The key 'k' .*cannot"):
        joined({"k": own}, {"k": theirs, "v": [0]})


def test_a_key_with_two_rows_is_refused_with_its_value():
    with pytest.raises(DataError, match="several rows with k=b, and 1 repeats"):
        joined({"k": ["a"]}, {"k": ["a", "b", "b"], "v": [0, 1, 2]})
    with pytest.raises(DataError, match="several rows with k=a, t=1"):
        joined({"k": ["a"], "t": [1]}, {"k": ["a"] * 3, "t": [1, 2, 1], "v": [0, 1, 2]}, as_of="t")


def with_weather(flights, weather):
    return pd.merge_asof(flights.sort_values("at"), weather.sort_values("at"), on="at", by="origin")


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_several_joins_give_what_pandas_gives_and_report_the_rows_without_a_match(preprocess, raw, format):
    flights = upload_days(raw, range(4), format=format)
    weather = upload_days(raw, range(1, 4), "weather", trips.weather, format)
    makers = [{"code": "a", "id": 1}, {"code": "b", "id": 2}]
    joins = [
        {"source": f"{raw.prefix}/weather/", "on": ["origin"], "as_of": "at"},
        {"source": PLANES, "on": "plane"},
        {"source": makers, "on": {"maker": "code"}, "prefix": "maker_"},
    ]

    result = preprocess(source=f"{raw.prefix}/flights/", joins=joins, splits={"train": 0.7, "test": 0.3})

    expected = with_weather(flights, weather).merge(PLANES, "left", "plane")
    assert_same(all_rows(preprocess, result), expected.assign(maker_id=expected.maker.map({"a": 1, "b": 2})))
    shares = [expected[name].isna().mean() for name in ("temp", "seats", "seats")]
    assert [join["unmatched_share"] for join in result["joins"]] == shares and shares[0] == 0.25
    assert preprocess(source=f"{raw.prefix}/flights/", joins=joins, splits={"train": 0.7, "test": 0.3}) == {
        **result,
        "cache": "hit",
        "job": False,
        "files_processed": 0,
        "files_reused": 4,
    }


def test_a_join_moves_no_row_to_another_split_and_fit_sees_its_columns(preprocess, raw):
    upload_days(raw, range(2))
    code = "def fit(rows): return float(rows.to_pandas().seats.mean())\ndef f(b, state): return b.assign(mean=state)"
    write_files(preprocess.folder / "code", {"t.py": code})
    arguments = {"source": raw.prefix, "splits": {"train": 0.5, "test": 0.5}}

    plain = all_rows(preprocess, preprocess(**arguments))
    rows = all_rows(
        preprocess, preprocess(**arguments, joins=[{"source": PLANES, "on": "plane"}], fit="t:fit", transform="t:f")
    )

    assert rows.split.equals(plain.split)
    assert rows["mean"][0] == pytest.approx(rows.seats[rows.split == "train"].mean())


def test_new_and_corrected_rows_of_a_table_reprocess_only_the_files_that_they_match(preprocess, raw, monkeypatch):
    flights, weather = upload_days(raw, range(6)), upload_days(raw, range(5), "weather", trips.weather)
    flights.loc[130, "plane"] = "rare"
    upload(raw, "flights/002.parquet", flights[120:180])
    planes, read, real = PLANES, [], RawReader.files
    monkeypatch.setattr(
        RawReader, "files", lambda self, files, *a, **k: read.extend(files) or real(self, files, *a, **k)
    )

    def processed():
        read.clear()
        joins = [
            {"source": f"{raw.prefix}/weather/", "on": "origin", "as_of": "at"},
            {"source": upload(raw, "planes.csv", planes), "on": "plane"},
        ]
        result = preprocess(source=f"{raw.prefix}/flights/", joins=joins)
        assert_same(all_rows(preprocess, result), with_weather(flights, weather).merge(planes, "left", "plane"))
        assert result["joins"][1]["unmatched"] == (~flights.plane.isin(planes.plane)).sum()
        return result["files_processed"], sorted({file.name.removeprefix(f"{raw.prefix}/") for file in read})

    assert processed()[0] == 6
    weather = pd.concat([weather, upload_days(raw, [5], "weather", trips.weather)], ignore_index=True)
    assert processed() == (1, ["flights/005.parquet", "planes.csv", "weather/005.parquet"])
    assert "the joined table" in preprocess.log
    weather = pd.concat([weather, upload_days(raw, [6], "weather", trips.weather)], ignore_index=True)
    assert processed()[0] == 0
    planes = pd.concat([pd.DataFrame([["rare", 5, "a"], ["unused", 6, "b"]], columns=list(planes)), planes])
    assert processed() == (1, ["flights/002.parquet", "planes.csv"])
    weather.loc[36:71, "temp"] += 1
    upload(raw, "weather/001.parquet", weather[36:72])
    assert processed()[0] == 1


def test_a_delta_table_can_be_joined_at_its_latest_version(preprocess, raw, tmp_path):
    from deltalake import write_deltalake

    flights, table = upload_days(raw, range(2)), str(tmp_path / "planes")
    for part, mode in ((PLANES[:10], "error"), (PLANES[10:], "append")):
        write_deltalake(table, part.reset_index(drop=True), mode=mode)
        result = preprocess(source=raw.prefix, joins=[{"source": table, "on": "plane"}])

    assert_same(all_rows(preprocess, result), flights.merge(PLANES, "left", "plane"))


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ({"on": "plain"}, "on 'plain', which is not a raw column. Did you mean 'plane'"),
        ({"on": "origin"}, "has 'plane', as the rows already do. Give the join a 'prefix'"),
        ({"on": "origin", "prefix": "p_"}, "no column 'origin' to join on"),
        ({"on": "plane", "how": "inner"}, r"joins\[0\] has no 'how'"),
        ({}, "needs a 'source', and columns in 'on'"),
        ({"on": "plane", "tolerance": timedelta(1)}, "no 'as_of'"),
        ({"on": "plane", "source": PLANES[["plane"]]}, "no column but its keys"),
        ({"on": "plane", "source": PLANES[:0]}, "has no rows"),
        ({"as_of": "plane"}, "must hold times or numbers"),
        ({"on": "plane", "read_options": {"catalog": {"token": "t"}}}, "Name a catalog"),
    ],
)
def test_a_join_that_cannot_work_is_refused(preprocess, raw, join, message):
    upload_days(raw, [0])

    with pytest.raises((ConfigurationError, DataError), match=message):
        preprocess(source=raw.prefix, joins=[{"source": PLANES, **join}])


def test_a_table_that_is_too_large_is_refused_before_a_job_or_while_it_is_read(preprocess, raw, monkeypatch):
    upload_days(raw, [0])
    joins = [{"source": upload(raw, "t.parquet", PLANES.assign(text="x" * 10_000)), "on": "plane"}]
    monkeypatch.setattr(joined_tables, "MOST_TABLE_BYTES", 100_000)

    job = preprocess.submit(source=f"{raw.prefix}/flights/", joins=joins)
    with pytest.raises(DataError, match="is too large"):
        job()
    monkeypatch.setattr(limits, "MOST_TABLE_BYTES", 1000)
    with pytest.raises(DataError, match="is too large"):
        preprocess.plan(source=f"{raw.prefix}/flights/", joins=joins)


@pytest.mark.parametrize(
    ("trained", "now", "fails"),
    [
        (Matches(10_000, 0), Matches(894, 894), True),
        (Matches(10_000, 0), Matches(894, 20), False),
        (Matches(10_000, 0), Matches(1, 1), True),
        (Matches(10_000, 1600), Matches(1, 1), False),
        (Matches(10_000, 1600), Matches(900, 250), False),
        (Matches(10_000, 1600), Matches(900, 450), True),
        (Matches(10_000, 9000), Matches(900, 900), True),
        (Matches(10_000, 10_000), Matches(900, 900), False),
    ],
)
def test_far_more_rows_without_a_match_than_in_training(trained, now, fails):
    def check():
        JoinFacts("", {"train": trained}).check(Join(["t"], []), now)

    if fails:
        with pytest.raises(DataError, match="allow_unmatched_rows"):
            check()
    else:
        assert check() is None
