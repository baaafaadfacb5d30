"""`group_by`, `order_by` and `lookback`, against pandas on the whole table."""

import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla.cluster.preprocess import shuffling
from airflow_provider_rayxla.errors import ConfigurationError, DataError
from tests.support import trips
from tests.support.data import write_files
from tests.support.trips import all_rows, assert_same, upload, upload_days
from tests.user_code import trip_features

pytestmark = [pytest.mark.directory_store, pytest.mark.slow]

HASHED = {"splits": {"train": 0.6, "val": 0.2, "test": 0.2}}
TWO_DAYS = {"lookback": timedelta(days=2)}


@pytest.fixture
def run(preprocess, raw):
    (preprocess.folder / "code").mkdir()
    shutil.copy(trip_features.__file__, preprocess.folder / "code")

    def run(transform, **arguments):
        given = {"source": f"{raw.prefix}/flights/", "group_by": "plane", "order_by": "at", **arguments}
        return preprocess(transform=f"trip_features:{transform}", **given)

    return run


@pytest.fixture(params=["in one task", "in many buckets"])
def buckets(request, monkeypatch):
    if request.param == "in many buckets":
        monkeypatch.setattr(shuffling, "_LEAST_TO_SHUFFLE", 0)
        monkeypatch.setattr(shuffling, "_BUCKET_BYTES", 12_000)


def oracle(transform, flights):
    """Ties keep the order of the files and their rows."""
    ordered = flights.sort_values(["plane", "at"], kind="stable", ignore_index=True)
    return pd.DataFrame(getattr(trip_features, transform)(ordered))


def by_time(**starts):
    splits = {name: start and str(trips.START + pd.Timedelta(days=start)) for name, start in starts.items()}
    return {"split_time_by": "at", "splits": splits}


@pytest.mark.usefixtures("buckets")
@pytest.mark.parametrize("split", [{}, HASHED, by_time(train=None, val=3.5, test=5)])
def test_each_group_comes_whole_and_in_order_and_rows_stay_in_their_splits(run, preprocess, raw, split):
    flights = upload_days(raw, range(6), format="csv")

    result = run("whole_past", **split)

    rows = all_rows(preprocess, result)
    assert_same(rows, oracle("whole_past", flights))
    assert rows.split.equals(all_rows(preprocess, preprocess(source=raw.prefix, **split)).split)
    assert preprocess.frame(result).id.is_monotonic_increasing
    assert run("whole_past", **split)["job"] is False


def test_fit_sees_only_training_rows_and_a_split_given_by_files_sees_its_past(run, preprocess, raw):
    flights = pd.concat([upload_days(raw, range(3), "a"), upload_days(raw, [3], "b")], ignore_index=True)
    source = {"val": f"{raw.prefix}/b/", "train": f"{raw.prefix}/a/"}

    rows = all_rows(preprocess, run("with_state", source=source, fit="trip_features:fit"))

    assert_same(rows, oracle("whole_past", flights))
    assert rows.fitted.equals(rows.split == "train")


def test_ties_across_files_go_by_the_files_names_and_null_keys_are_a_group(run, preprocess, raw):
    flights = trips.day(0).assign(at=trips.START, plane=lambda f: f.plane.where(f.id % 7 > 0))
    names = [upload(raw, f"{n}.parquet", flights[n * 20 : n * 20 + 20]) for n in range(3)]

    assert_same(all_rows(preprocess, run("whole_past", source=names[::-1], **HASHED)), oracle("whole_past", flights))


@pytest.mark.parametrize("transform", ["as_arrays", "filtered_and_sorted", "merged", "doubled", "noisy"])
def test_rows_are_traced_through_what_transforms_do(run, preprocess, raw, transform):
    flights = upload_days(raw, range(5))
    run(transform, **HASHED, **TWO_DAYS)
    flights = pd.concat([flights, upload_days(raw, range(5, 8))])
    run(transform, **HASHED, **TWO_DAYS)
    flights = pd.concat([flights, upload_days(raw, [8])])

    rows = all_rows(preprocess, run(transform, **HASHED, **TWO_DAYS))

    assert_same(rows, oracle(transform, flights).drop(columns="noise", errors="ignore"))
    splits = all_rows(preprocess, preprocess(source=raw.prefix, **HASHED)).set_index("id").split
    assert rows.split.tolist() == splits[rows.id].tolist()


def test_a_transform_may_aggregate_groups_that_are_not_divided(run, preprocess, raw):
    flights = upload_days(raw, range(3))

    assert_same(all_rows(preprocess, run("per_plane", **HASHED, split_hash_by="plane")), oracle("per_plane", flights))
    with pytest.raises(ConfigurationError, match="let split_hash_by be the group_by"):
        run("per_plane", **HASHED)


@pytest.mark.usefixtures("buckets")
def test_a_new_or_corrected_file_reprocesses_only_the_days_that_it_reaches(run, preprocess, raw, capsys):
    days = {number: trips.day(number) for number in range(12)}
    upload_days(raw, days)

    def processed():
        capsys.readouterr()
        result = run("window", **HASHED, **TWO_DAYS)
        assert_same(all_rows(preprocess, result), oracle("window", pd.concat([days[n] for n in sorted(days)])))
        return result["files_processed"]

    assert processed() == 12
    days[12] = upload_days(raw, [12])
    assert processed() == 1
    assert "Reading 4 more files" in (log := capsys.readouterr().out) and "all earlier files" not in log
    days[4] = upload_days(raw, [4], make=lambda n: trips.day(n, seed=1))
    assert processed() == 3
    preprocess.storage.delete([f"{raw.prefix}/flights/008.parquet"])
    del days[8]
    assert processed() == 2
    # A new day's file that has one late row affects the days after that row, and not all in between.
    late = trips.day(1, seed=2)[:1].assign(id=99_999)
    days[13] = upload_days(raw, [13], make=lambda n: pd.concat([trips.day(n), late]))
    assert processed() <= 4


def test_a_changed_row_of_a_joined_table_reaches_the_days_after_it(run, preprocess, raw):
    flights, weather = upload_days(raw, range(8)), upload_days(raw, range(8), "weather", trips.weather)
    arguments = {"joins": [{"source": f"{raw.prefix}/weather/", "on": "origin", "as_of": "at"}], **TWO_DAYS}
    run("for_a_model", **arguments)
    weather.loc[72:107, "temp"] += 1
    upload(raw, "weather/002.parquet", weather[72:108])

    result = run("for_a_model", **arguments)

    both = pd.merge_asof(flights.sort_values("at", kind="stable"), weather.sort_values("at"), on="at", by="origin")
    expected = trip_features.for_a_model(both.sort_values(["plane", "at"], kind="stable", ignore_index=True))["x"]
    assert result["files_processed"] == 3
    np.testing.assert_allclose(np.stack(preprocess.frame(result).x), expected[np.argsort(expected[:, 0])], rtol=1e-12)


def test_a_rolling_window_sees_the_rows_before_it_and_moves_at_the_cost_of_a_day(run, preprocess, raw):
    flights = upload_days(raw, range(16))

    for first, cost in ((6, 9), (7, 1)):
        end = str(trips.START + pd.Timedelta(days=first + 9))
        result = run("window", **TWO_DAYS, **by_time(train=first, val=first + 7), split_end=end)
        expected = oracle("window", flights).query(f"{first * 1000} <= id < {(first + 9) * 1000}")
        assert_same(all_rows(preprocess, result), expected)
        assert result["files_processed"] == cost


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize(
    ("transform", "kwargs"),
    [("count", {}), ("largest", {}), ("lag", {}), ("window", {"days": 3}), ("window", {"days": 9})],
)
def test_a_lookback_that_is_too_short_is_an_error(run, raw, transform, kwargs, cold):
    with pytest.raises(ConfigurationError, match="lookback is 2 days, 0:00:00, but the transform reaches further"):
        for numbers in [range(6)] if cold else [[number] for number in range(6)]:
            upload_days(raw, numbers, make=lambda n: trips.day(n, planes=60))
            run(transform, transform_kwargs=kwargs, **TWO_DAYS)


@pytest.mark.usefixtures("buckets")
def test_a_lag_by_rows_works_until_a_group_comes_back_after_a_long_time(run, preprocess, raw, capsys):
    def shops(number, *more):
        names = ["a", "b", *more]
        return trips.day(number, len(names)).assign(plane=names, at=trips.START + pd.Timedelta(days=number))

    flights = upload_days(raw, range(10), make=lambda n: shops(n, *(["away"] if n < 2 else [])))
    run("lag", **TWO_DAYS)
    flights = pd.concat([flights, upload_days(raw, [10], make=lambda n: shops(n, "new"))])

    assert_same(all_rows(preprocess, run("lag", **TWO_DAYS)), oracle("lag", flights))
    assert "all earlier files" not in capsys.readouterr().out
    upload_days(raw, [11], make=lambda n: shops(n, "away"))
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="reaches further back: its result for 'last'"):
            run("lag", **TWO_DAYS)


def test_a_rare_event_long_ago_is_not_lost_by_a_days_run(run, raw):
    def with_events(number):
        rows = trips.day(number, 3).assign(plane=["a", "b", "away" if number in (0, 8) else "c"])
        return rows.assign(delay=(rows.id == 2).astype(int))

    upload_days(raw, range(8), make=with_events)
    run("events", **TWO_DAYS)
    upload_days(raw, [8], make=with_events)

    with pytest.raises(ConfigurationError, match="reaches further back"):
        run("events", **TWO_DAYS)


def test_features_of_whole_groups_alone_are_traced_by_their_index(run, preprocess, raw):
    flights = upload_days(raw, range(3))

    found = preprocess.frame(run("share", **HASHED)).x

    in_training = preprocess.frame(preprocess(source=raw.prefix, **HASHED)).id
    np.testing.assert_allclose(found, trip_features.share(flights).x[flights.id.isin(in_training)])


def test_one_series_needs_no_group_and_its_times_may_be_text(run, preprocess, raw):
    flights = upload_days(raw, range(3), make=lambda n: trips.day(n).astype({"at": str}))

    rows = all_rows(preprocess, run("across_groups", group_by=None, **HASHED, **TWO_DAYS))

    assert_same(rows, trip_features.across_groups(flights.sort_values("at", kind="stable")))


@pytest.mark.parametrize(
    ("transform", "arguments", "message"),
    [
        ("across_groups", {}, r"other groups in its batch: its result for 'last'.*groupby\(\['plane'\]\)"),
        ("centered", {}, "other groups in its batch: its result for 'x'"),
        ("future", TWO_DAYS, "looks at a group's later rows: its result for 'next'"),
        ("untraceable", HASHED, "cannot be traced"),
        ("reversed_arrays", HASHED, "cannot be traced"),
        ("lag", {"group_by": "plain"}, "group_by names 'plain', which is not a raw column. Did you mean 'plane'"),
        ("lag", {"order_by": "origin"}, "in the column 'origin' of order_by is not a date or time"),
        ("lag", {"order_by": "id", **TWO_DAYS}, "in the column 'id' of order_by is not a date or time"),
        ("lag", {"order_by": None, **TWO_DAYS}, "lookback is given, but no order_by"),
    ],
)
def test_what_would_give_other_features_than_the_whole_table_is_refused(run, raw, transform, arguments, message):
    upload_days(raw, range(3))

    with pytest.raises((ConfigurationError, DataError), match=message):
        run(transform, **arguments)


def test_a_row_without_a_time_is_refused_with_its_file(run, raw):
    upload(raw, "flights/0.parquet", trips.day(0).assign(at=lambda f: f["at"].where(f.id > 1)))

    with pytest.raises(DataError, match=r"0\.parquet: The column 'at' of order_by is null in 2 rows"):
        run("window", **TWO_DAYS)


def test_files_with_other_categories_columns_and_long_ids_meet_in_one_group(preprocess, raw):
    write_files(preprocess.folder / "code", {"t.py": Path(trip_features.__file__).read_text()})
    first = trips.day(0).astype({"plane": "category"}).assign(id=lambda f: f.id + 2**60)
    second = trips.day(1).astype({"plane": "category"}).assign(id=lambda f: f.id + 2**60, more=1)
    upload_days(raw, range(2), make=[first, second].__getitem__)

    rows = all_rows(preprocess, preprocess(source=raw.prefix, transform="t:lag", group_by="plane", order_by="at"))

    assert_same(rows, oracle("lag", pd.concat([first, second]).astype({"plane": str})))
