import json
from datetime import UTC, date, datetime, timedelta, timezone

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import ConfigurationError, DataError
from tests.support import data
from tests.support.tables import Delta

pytestmark = pytest.mark.directory_store

CODE = """
def fit(rows):
    return {"ids": sorted(rows.to_pandas()["id"].tolist())}
"""


def hours(day, days=1):
    """A row for every six hours, whose id is the day and the hour."""
    times = pd.date_range(f"2026-01-{day:02}", periods=4 * days, freq="6h")
    return pd.DataFrame({"id": times.day * 100 + times.hour, "at": times})


@pytest.fixture
def split(preprocess, raw):
    def run(val, train=None, **arguments):
        arguments = {"source": raw.prefix, "split_time_by": "at", "splits": {"train": train, "val": val}, **arguments}
        result = preprocess(**arguments)
        return result, {name: preprocess.frame(result, name)["id"].tolist() for name in result["rows_by_split"]}

    return run


def test_when_the_cut_moves_only_new_files_and_those_that_it_crosses_are_processed(split, raw):
    for day in (1, 2, 3, 4):
        raw(f"{day}.csv", hours(day))
    first, ids = split("2026-01-03 12:00")
    assert (ids["train"][-3:], ids["val"][:3], first["files_processed"]) == ([218, 300, 306], [312, 318, 400], 4)
    assert split("2026-01-03T12:00Z")[0] == {
        **first,
        "cache": "hit",
        "job": False,
        "files_processed": 0,
        "files_reused": 4,
    }

    raw("5.csv", hours(5))
    crossed, ids = split("2026-01-04 12:00")
    assert (crossed["files_processed"], crossed["files_reused"]) == (3, 2)
    assert ids["train"] + ids["val"] == hours(1, 5)["id"].tolist() and ids["val"][0] == 412

    split(date(2026, 1, 4))
    raw("6.csv", hours(6))
    between, ids = split(date(2026, 1, 5), train="2026-01-02")
    assert (between["files_processed"], between["files_reused"]) == (1, 4)
    assert ids == {"train": hours(2, 3)["id"].tolist(), "val": hours(5, 2)["id"].tolist()}


def test_fit_sees_the_training_rows_alone(split, raw, preprocess):
    data.write_files(preprocess.folder / "code", {"f.py": CODE})
    raw("all.parquet", hours(1, 3))
    splits = {"test": "2026-01-03", "train": "None", "val": "2026-01-02"}

    for _ in range(2):
        result, ids = split(None, splits=splits, fit="f:fit")

    assert preprocess.open(result).state["ids"] == ids["train"] == [100, 106, 112, 118]
    assert (ids["val"], ids["test"], result["job"]) == ([200, 206, 212, 218], [300, 306, 312, 318], False)


BERLIN = timezone(timedelta(hours=1))
TIMES = [datetime(2026, 1, 2, 0, 30, tzinfo=BERLIN), datetime(2026, 1, 2, 1, tzinfo=BERLIN)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("zoned.parquet", pd.DataFrame({"id": [1, 2], "at": TIMES})),
        ("zoned.csv", pd.DataFrame({"id": [1, 2], "at": TIMES})),
        ("text.jsonl", "\n".join(json.dumps({"id": n + 1, "at": str(at)}) for n, at in enumerate(TIMES)).encode()),
        ("naive.csv", b"id,at\n1,2026-01-01 23:59:59.999999\n2,2026-01-02 00:00"),
        ("dates.csv", b"id,at\n1,2026-01-01\n2,2026-01-02"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("cut", ["2026-01-02", "2026-01-02 01:00:00+01:00"])
def test_what_has_no_zone_is_utc_and_a_start_belongs_to_its_split(split, raw, name, content, cut):
    raw(name, content)

    assert split(cut)[1] == {"train": [1], "val": [2]}


def test_the_time_may_come_from_folders_or_from_a_table(split, raw, s3):
    for day in (1, 2):
        raw(f"at=2026-01-0{day}/a.csv", pd.DataFrame({"id": [day]}))
    table = Delta(s3, hours(1, 2).astype({"at": "datetime64[us]"}))

    assert split("2026-01-02")[1] == {"train": [1], "val": [2]}
    assert split("2026-01-02 18:00", source=table.root, read_options={"filter": "id > 206"})[1] == {
        "train": [212],
        "val": [218],
    }


def test_a_null_time_is_an_error_until_it_is_given_a_place(split, raw):
    raw("a.csv", b"id,at\n1,2026-01-01\n2,\n")
    raw("b.csv", b"id,at\n3,2026-01-02\n")
    raw("c.csv", b"id,at\n4,\n")

    with pytest.raises(DataError, match=r"nulls, in .*a\.csv.*split_null_times='drop'"):
        split("2026-01-02")
    assert split("2026-01-02", split_null_times="drop")[1] == {"train": [1], "val": [3]}
    assert split("2026-01-02", split_null_times="train")[1] == {"train": [1, 2, 4], "val": [3]}
    assert split("2026-01-02", split_null_times="val")[1] == {"train": [1], "val": [2, 3, 4]}


def test_numbers_are_no_times_until_their_format_is_given(split, raw):
    raw("a.csv", b"id,at\n1,20260101\n2,20260102\n")

    with pytest.raises(DataError, match=r"20260101 in the column 'at'.*date_formats"):
        split("2026-01-02")
    assert split("2026-01-02", read_options={"date_formats": {"at": "%Y%m%d"}})[1] == {"train": [1], "val": [2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"splits": {"train": 0.8, "val": 0.2}}, "an ISO date or time"),
        ({"splits": {"train": None, "val": ""}}, "the same start"),
        ({"splits": None}, "but no splits"),
        ({"split_end": "2026-01-02"}, "'val' would be empty"),
        ({"split_end": "soon"}, "split_end is 'soon'"),
        ({"split_end": "2026-01-02", "split_time_by": None}, "split_end is given, but no split_time_by"),
        ({"split_hash_by": "id"}, "both given"),
        ({"split_null_times": "trian"}, "Did you mean 'train'"),
        ({"split_time_by": "att"}, "Did you mean 'at'"),
        ({"splits": {"train": None, "val": "2020-01-01"}}, "no row has 'at' before 2020"),
    ],
)
def test_mistakes_are_named(split, raw, arguments, message):
    raw("a.csv", hours(1))

    with pytest.raises((ConfigurationError, DataError), match=message):
        split("2026-01-02", **arguments)


def run_for(preprocess, logical_date, interval=None):
    """Let the next tasks belong to a DAG run of that date. `interval` is the length of its data interval."""
    start = datetime.fromisoformat(logical_date).replace(tzinfo=UTC)
    preprocess.context = {"logical_date": start, "data_interval_start": start}
    preprocess.context["data_interval_end"] = start + (interval or timedelta())


def test_a_backfill_sees_no_row_from_after_its_run(split, raw, preprocess):
    for day in range(1, 15):
        raw(f"{day:02}.csv", hours(day))

    run_for(preprocess, "2026-01-08")
    assert split("2026-01-07")[1]["val"] == [700, 706, 712, 718]
    assert "val has 'at' from 2026-01-07T00:00:00+00:00 and before 2026-01-08" in preprocess.log
    assert split("2026-01-07", split_end="2026-01-07 12:00")[1]["val"] == [700, 706]
    assert split("2026-01-07", split_end=date(2026, 2, 1))[1]["val"][-1] == 1418
    run_for(preprocess, "2026-01-08", timedelta(days=1))
    assert split("2026-01-08")[1]["val"] == [800, 806, 812, 818]


def test_the_same_rows_are_the_same_dataset_on_a_later_day(split, raw, preprocess):
    raw("a.csv", hours(1, 3))
    run_for(preprocess, "2026-01-08")
    first, _ = split("2026-01-03")

    run_for(preprocess, "2026-01-09")
    second, _ = split("2026-01-03")

    assert (second["job"], second["dataset_uri"]) == (False, first["dataset_uri"])
