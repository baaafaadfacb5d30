"""The statistics of raw rows, against pandas and NumPy on all of them."""

import json
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.sources import stretches
from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.data.statistics.profiling import profile_of
from airflow_provider_rayxla.protocol.profiles import RANKS, Profile, merge
from airflow_provider_rayxla.store.datasets import parts
from tests.support import trips
from tests.support.data import write_files
from tests.support.trips import upload, upload_days

pytestmark = pytest.mark.directory_store


@pytest.mark.parametrize("seed", range(6))
def test_merged_pieces_describe_the_whole(seed):
    chance, count = np.random.default_rng(seed), [300, 50_000][seed % 2]
    frame = pd.DataFrame(
        {
            "x": np.sort(chance.lognormal(size=count)) if seed < 2 else chance.lognormal(size=count),
            "few": chance.choice([1, 2, 7], count, p=[0.7, 0.2, 0.1]),
            "code": chance.choice(list("abcde"), count, p=[0.4, 0.3, 0.2, 0.05, 0.05]),
            "many": chance.integers(0, count // 3, count).astype(str),
        }
    )
    frame.loc[chance.random(count) < 0.1, ["x", "code"]] = None
    table, cuts = pa.table(frame), [0, *np.sort(chance.integers(1, count, 5)), count]

    pieces = (profile_of(table[start:end]) for start, end in zip(cuts, cuts[1:], strict=False))  # noqa: RUF007
    found = merge(Profile.from_json(json.loads(json.dumps(piece.to_json()))) for piece in pieces)

    x, known = found.columns["x"], frame.x.dropna()
    assert (found.rows, x.nulls, x.quantiles[0], x.quantiles[-1]) == (
        count,
        count - len(known),
        known.min(),
        known.max(),
    )
    assert (x.mean, x.deviation) == pytest.approx((known.mean(), known.std(ddof=0)))
    assert [(known <= value).mean() for value in x.quantiles] == pytest.approx(RANKS, abs=0.05)
    assert found.columns["code"].frequent == frame.code.value_counts().to_dict()
    assert found.columns["few"].frequent == pytest.approx(
        frame.few.astype(str).value_counts().to_dict(), abs=0.03 * count
    )
    assert (found.columns["few"].distinct, found.columns["code"].distinct) == (3, 5)
    assert [found.columns[n].distinct for n in ("x", "many")] == pytest.approx(
        [len(known), frame.many.nunique()], rel=0.4
    )
    whole = profile_of(table.take(chance.permutation(count)))
    assert [(c.checksum, c.hashes) for c in whole.columns.values()] == [
        (c.checksum, c.hashes) for c in found.columns.values()
    ]


def test_every_type_has_a_profile_that_json_can_hold():
    columns = {
        "huge": [1e308, -1e308, 1e308],
        "odd": [float("nan"), float("inf"), 1.0],
        "half": pa.array(np.float16([1, 2, 3])),
        "long": pa.array([2**64 - 1, 2**64 - 2, None], pa.uint64()),
        "flag": [True, None, False],
        "money": [Decimal("1.10"), Decimal("2.20"), None],
        "day": [date(2026, 1, 1), date(9999, 12, 31), None],
        "iso": ["2026-01-01T00:00:00Z", "", None],
        "wait": [timedelta(1), None, timedelta(2)],
        "category": pa.array(["é", "é", None]).dictionary_encode(),
        "blob": [b"\xff", b"", None],
        "list": [[1], [], None],
        "vector": pa.array([[1.0, 2], [3, 4], None], pa.list_(pa.float32(), 2)),
        "struct": [{"a": 1, "b": {"c": "x"}}, None, {"a": 2, "b": None}],
        "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "none": pa.nulls(3),
        "time": pa.array([1, 2, None], pa.time32("s")),
    }

    found = merge([profile_of(pa.table(columns))] * 2)

    json.dumps(found.to_json(), allow_nan=False)
    nulls = {name: column.nulls // 2 for name, column in found.columns.items()}
    assert nulls == {
        **dict.fromkeys(nulls, 1),
        "huge": 0,
        "half": 0,
        "odd": 2,
        "iso": 2,
        "none": 3,
        "struct.b.c": 2,
        "list[]": 0,
        "vector[0]": 0,
        "vector[1]": 0,
    }
    assert found.columns["long"].distinct == 2 and found.columns["vector[1]"].mean == 3
    assert (
        found.columns["iso"].quantiles[0] == found.columns["day"].quantiles[0] == pd.Timestamp("2026-01-01").timestamp()
    )


@pytest.mark.parametrize("grouped", [{}, {"group_by": "plane"}])
@pytest.mark.parametrize(
    "split",
    [
        {"splits": {"train": 0.7, "val": 0.3}},
        {"split_time_by": "at", "splits": {"train": None, "val": "2026-03-03T12:00"}},
    ],
)
def test_a_dataset_has_them_by_file_and_split_from_before_its_transform(preprocess, raw, split, grouped):
    flights = upload_days(raw, range(4))
    write_files(preprocess.folder / "code", {"t.py": "def f(b): return b[['id']].assign(distance=0)"})

    dataset = preprocess.open(preprocess(source=raw.prefix, transform="t:f", **split, **grouped))

    own = flights[flights.id.isin(dataset.to_arrow("val")["id"].to_pylist())]
    assert dataset.raw_statistics().rows == 240
    assert dataset.raw_statistics("val").columns["distance"].mean == pytest.approx(own.distance.mean())
    one = dataset.raw_statistics(source=f"{raw.prefix}/flights/002.parquet")
    assert one.columns["origin"].frequent == flights[120:180].origin.value_counts().to_dict()
    assert dataset.record.raw_statistics["delay"].high == flights.delay.max()


def test_no_row_is_read_again_when_parts_are_rearranged_or_a_file_is_divided(preprocess, raw, monkeypatch):
    flights, read, real = upload_days(raw, [0, 1, 3]), [], RawReader.files
    preprocess(source=raw.prefix)
    monkeypatch.setattr(stretches, "STRETCH_BYTES", 4000)
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 10_000)
    monkeypatch.setattr(
        RawReader, "files", lambda self, files, *a, **k: read.extend(files) or real(self, files, *a, **k)
    )
    trips.day(2, 900).to_parquet(path := preprocess.folder / "large", row_group_size=100)
    raw("flights/002.parquet", path.read_bytes())

    found = preprocess.open(preprocess(source=raw.prefix)).raw_statistics()

    assert len(read) > 1 and {file.name for file in read} == {f"{raw.prefix}/flights/002.parquet"}
    assert found.columns["delay"].mean == pytest.approx(pd.concat([flights, trips.day(2, 900)]).delay.mean())


def test_a_file_keeps_its_own_type_when_another_makes_the_column_text(preprocess, raw):
    upload_days(raw, [0], format="csv")
    upload(raw, "flights/001.csv", trips.day(1).assign(distance="far"))

    dataset = preprocess.open(preprocess(source=raw.prefix))

    first, second = (
        dataset.raw_statistics(source=f"{raw.prefix}/flights/00{n}.csv").columns["distance"] for n in (0, 1)
    )
    assert (first.type, first.mean, second.type) == ("int64", pytest.approx(trips.day(0).distance.mean()), "string")
