"""`CheckDataOperator` on datasets and predictions that the real jobs made."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_provider_rayxla.commands.cli import main
from airflow_provider_rayxla.errors import AnomalyError, ConfigurationError
from airflow_provider_rayxla.local.flights import table_path
from airflow_provider_rayxla.pruning.removal import prune
from airflow_provider_rayxla.store.datasets import parts
from tests.support import damage, trips
from tests.support.checking import Checker
from tests.support.checkpoints import promote
from tests.support.counting import CountingStorage
from tests.support.predicting import Models
from tests.support.trips import upload, upload_days

pytestmark = [pytest.mark.directory_store, pytest.mark.slow]

SPLITS = {"splits": {"train": 0.8, "val": 0.2}}
ROLES = damage.Roles(["distance", "air_time", "arr_delay"], ["carrier", "origin"])


@cache
def real_days():
    """From Monday, 23 September, over a change of month."""
    flights = pd.read_csv(table_path("flights.csv.zip")).query("923 <= month * 100 + day <= 1006")
    return [rows for _, rows in flights.groupby(["month", "day"])]


def day(number):
    return trips.day(number, 400, planes=300)


@pytest.fixture
def check(preprocess):
    return Checker(preprocess)


@pytest.fixture
def week(preprocess, raw):
    """A dataset of seven sound days, and a function that makes one with more."""
    upload_days(raw, range(7), make=day)

    def with_more(**frames):
        for name, frame in frames.items():
            upload(raw, f"flights/{name.removeprefix('_')}.parquet", frame)
        return preprocess(source=f"{raw.prefix}/flights/", **SPLITS)

    return with_more(), with_more


def test_each_kind_of_damage_to_real_flights_is_named_and_a_weekend_and_a_new_month_are_not(preprocess, raw, check):
    days, chance = real_days(), np.random.default_rng(0)
    upload_days(raw, range(5), make=days.__getitem__, format="csv")
    reference = preprocess(source=raw.prefix, **SPLITS)
    upload_days(raw, range(5, 13), make=days.__getitem__, format="csv")
    expected = []
    for number, kind in enumerate(damage.KINDS):
        frame, column = damage.damaged(
            kind,
            days[13] if number == 0 else days[number % 5].sample(frac=0.98, random_state=number),
            days[12],
            ROLES,
            chance,
        )
        upload(raw, f"flights/{100 + number}.csv", frame)
        expected.append((f"{100 + number}.csv", column))

    # Files that lack a column may be in one dataset if the transform does not need it.
    (preprocess.folder / "code").mkdir()
    (preprocess.folder / "code" / "t.py").write_text("def f(b): return b[['flight']]")
    found = check.anomalies(preprocess(source=raw.prefix, transform="t:f", **SPLITS), reference)

    assert set(expected) <= set(found) and {name for name, _ in found} == {name for name, _ in expected}


def test_an_anomaly_fails_the_task_for_good_and_says_what_the_column_was_and_is(week, check, raw):
    reference, with_more = week
    data = with_more(_007=day(7), _008=day(8).assign(distance=lambda f: f.distance * 100))

    with pytest.raises(AnomalyError, match=r"rayxla accept [0-9a-f]{12}") as raised:
        check(data, reference)

    (anomaly,) = check.xcom["anomalies"]
    assert isinstance(raised.value, AirflowFailException) and anomaly["reason"] in check.xcom["rayxla_error"]["message"]
    assert (anomaly["source"], anomaly["column"]) == (f"{raw.prefix}/flights/008.parquet", "distance")
    assert pd.Series(anomaly["reason"]).str.fullmatch(
        r".*008\.parquet: 'distance' has a median of 1\d\d,\d00, and had 1,\d+ to 1,\d+ in 8 other files\."
    )[0]
    (chart,) = check.xcom["rayxla_check"]["charts"]
    before, now = (np.array([bar[side] for bar in chart["bars"]]) for side in ("before", "now"))
    assert (before.sum(), now.sum()) == pytest.approx((1, 1), abs=0.01) and np.minimum(before, now).sum() < 0.15
    with pytest.raises(AirflowSkipException, match="'distance' has a median"):
        check(data, reference, on_anomaly="skip")
    assert check(data, reference, ignore="distance")["summary"] == "2 new file(s) are like those before them."
    with pytest.raises(ConfigurationError, match="on_anomaly is 'ignore'"):
        check(data, reference, on_anomaly="ignore")


@pytest.mark.parametrize("how", ["argument", "id", "name"])
def test_an_accepted_file_is_not_raised_again_and_makes_its_change_usual(week, check, preprocess, capsys, how):
    def in_meters(number):
        return day(number).assign(distance=lambda f: f.distance * 1609)

    reference, with_more = week
    data, store = with_more(_007=in_meters(7)), ["--store", preprocess.defaults["store"], "--aws-conn-id", "None"]
    (anomaly,) = check(data, reference, on_anomaly="warn")["anomalies"]
    assert main(["accept", *store]) == 0 and anomaly["reason"] in capsys.readouterr().out
    assert main(["accept", "006.parquet", *store]) == 1

    if how == "argument":
        assert check(data, reference, accept_files=anomaly["id"])["anomalies"] == []
    else:
        assert main(["accept", anomaly["id"] if how == "id" else "007.parquet", *store]) == 0

    assert check(with_more(_008=in_meters(8)), reference)["anomalies"] == []
    assert check.anomalies(with_more(_007=in_meters(7).assign(delay=None)), reference)[0] == ("007.parquet", "distance")


def test_without_a_reference_it_passes_and_says_so_and_then_remembers_what_it_passed(week, check):
    first, with_more = week
    assert "no reference yet, since m@production does not exist" in check(first, "m@production")["summary"]
    assert "no reference yet, since this task has not passed" in check(first)["summary"]
    assert check(first)["summary"].startswith("No file is new")

    for _ in range(2):
        with pytest.raises(AnomalyError, match=r"007\.parquet has 150 rows, against 400 in 7 other files"):
            check(with_more(_007=day(7)[:150]))


def test_slow_drift_raises_nothing_however_old_the_reference_is(preprocess, raw, check):
    def drifting(number):
        rows = trips.day(number, 200 + 4 * number, planes=150)
        return rows.assign(distance=rows.distance + 60 * number, year=2025 + number // 30, week=f"week {number // 7}")

    upload_days(raw, range(7), make=drifting)
    reference = preprocess(source=raw.prefix)
    upload_days(raw, range(7, 45), make=drifting)

    assert check(preprocess(source=raw.prefix), reference)["files_checked"] == 38


def test_a_copy_of_any_earlier_file_is_found_but_a_file_that_is_written_again_is_none(week, check):
    reference, with_more = week

    assert check.anomalies(with_more(_003=day(3)[::-1]), reference) == []
    restamped = day(6).assign(at=lambda f: f["at"] + pd.Timedelta(days=1))
    found = check(with_more(_007=restamped, _008=day(0)), reference, on_anomaly="warn")["anomalies"]
    assert [anomaly["reason"].rpartition("/")[2] for anomaly in found] == ["006.parquet.", "000.parquet."]


def test_a_file_that_was_only_warned_of_does_not_make_its_damage_usual(week, check):
    first, with_more = week
    check(first)

    for number in (7, 8):
        data = with_more(**{f"_00{number}": day(number).assign(distance=lambda f: f.distance * 100)})
        assert check.anomalies(data) == [(f"00{number}.parquet", "distance")]


def test_a_source_of_one_dated_file_may_be_moved_but_not_repeated(preprocess, raw, check):
    def only(name):
        return preprocess(source=upload(raw, name, day(0)))

    reference = only("in/1.parquet")

    assert check.anomalies(only("moved/1.parquet"), reference) == []
    assert check.anomalies(only("in/2.parquet"), reference) == [("2.parquet", None)]


def test_a_partition_is_compared_with_itself_and_its_file_is_accepted_by_more_than_its_name(preprocess, raw, check):
    def add(country, number, factor):
        rows = (
            day(number + 50 * ord(country[0])).drop(columns=["at", "id"]).assign(distance=lambda f: f.distance * factor)
        )
        upload(raw, f"country={country}/day={number}/part.parquet", rows)

    for number in range(4):
        add("de", number, 1)
        add("jp", number, 100)
    reference = preprocess(source=raw.prefix)
    add("de", 4, 100)
    add("us", 4, 1)
    data = preprocess(source=raw.prefix)

    (anomaly,) = check(data, reference, on_anomaly="warn")["anomalies"]
    assert "country=de/day=4" in anomaly["source"] and anomaly["column"] == "distance"
    with pytest.raises(ConfigurationError, match="the name of 10 files"):
        check(data, reference, accept_files="part.parquet")


def test_a_table_may_be_compacted_but_not_lose_most_of_its_rows(preprocess, check, tmp_path):
    from deltalake import DeltaTable, write_deltalake

    def after(rows=None, mode="append"):
        if rows is not None:
            write_deltalake(tmp_path / "table", rows, mode=mode)
        return preprocess(source=f"file://{tmp_path}/table", format="delta")

    for number in range(8):
        write_deltalake(tmp_path / "table", day(number), mode="append")
    check(after())
    DeltaTable(tmp_path / "table").optimize.compact()

    assert check.anomalies(after()) == check.anomalies(after(day(8))) == []
    with pytest.raises(AnomalyError, match="the table has 400 rows, and it had 3,600"):
        check(after(day(9), "overwrite"))


def test_a_file_that_a_split_by_time_cuts_short_is_not_half_an_export(preprocess, raw, check):
    def until(end):
        return preprocess(source=raw.prefix, split_time_by="at", splits={"train": "2026-03-01T20:00"}, split_end=end)

    upload_days(raw, range(9), make=day)

    assert check(until("2026-03-09T10:00"), until("2026-03-08T10:00"))["files_checked"] == 2


def test_ids_and_free_text_put_no_values_in_xcom(preprocess, raw, check):
    def people(number, broken=False):
        chance = np.random.default_rng(number)
        numbers = 770_000_000 + chance.integers(0, 10**6, 300)
        rows = pd.DataFrame(
            {
                "serial": 770_000_000 + chance.permutation(10**6)[:300],
                "customer_id": 770_000_000 + numbers % 40,
                "contact": [f"person770{n % 20}@example.com" for n in numbers],
                "note": [f"call 770{n} about it" for n in numbers],
                "amount": chance.random(300),
            }
        )
        return rows.assign(**{name: rows[name][0] for name in list(rows)[:4]}) if broken else rows

    upload_days(raw, range(4), make=people)
    reference = preprocess(source=raw.prefix)
    upload_days(raw, [4], make=lambda number: people(number, broken=True))

    found = check.anomalies(preprocess(source=raw.prefix), reference)

    assert [column for _, column in found] == ["serial", "customer_id", "contact", "note"]
    assert (
        preprocess(source=raw.prefix)["cache"] == "hit"
        and preprocess.xcom["rayxla_data"]["raw_statistics"]["amount"]["high"]
    )
    pushed = json.dumps([check.xcom, preprocess.xcom["rayxla_data"]])
    assert [
        mark for mark in ("770,", "7700", "770.", "7.7", "person", "call ") if f" {mark}" in pushed.replace('"', " ")
    ] == []


def test_a_champion_stays_a_reference_after_its_dataset_is_pruned(preprocess, raw, check):
    upload_days(raw, range(7), "old", day)
    models = Models(preprocess)
    checkpoint = models.train(f"{raw.prefix}/old/", "{'x': f.distance}")
    promote(models.dataset.store, checkpoint.uri)
    prune(models.dataset.store, -1)
    assert preprocess.storage.stat(models.dataset.uri) is None
    upload_days(raw, [7, 8], "new", lambda number: day(number).assign(origin="EWR") if number == 8 else day(number))

    assert check.anomalies(preprocess(source=f"{raw.prefix}/new/"), "m@production") == [("008.parquet", "origin")]


def test_the_check_reads_no_more_after_many_days(preprocess, raw, check, s3, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_FILES", 1)
    preprocess.storage, requests = CountingStorage(s3.client), []
    for days in (30, 90):
        upload_days(raw, range(days))
        reference = preprocess(source=raw.prefix)
        upload_days(raw, [days])
        data = preprocess(source=raw.prefix)
        requests.append(preprocess.storage.counts(lambda: check(data, reference))["requests"])  # noqa: B023

    assert requests[0] == requests[1] > 28


def test_a_prediction_is_compared_with_the_training_data_and_with_earlier_predictions(preprocess, raw, check, groups):
    from tests.support.loop import Loop

    upload_days(raw, range(7), make=day)
    code = "{'x': np.where(f.origin == 'SFO', 50, 1) * f.distance.to_numpy(float)}"
    checkpoint = Models(preprocess).train(raw.prefix, code, feature_columns=["distance", "origin"], **SPLITS)
    loop = Loop(groups, preprocess.folder)
    loop.store = preprocess.defaults

    def anomalies(rows, **arguments):
        result = loop.prediction(checkpoint.uri, source=rows.drop(columns="delay").assign(more=1), keep_columns="id")
        found = check(result, on_anomaly="warn", **arguments)["anomalies"]
        return [(one["column"], one["reason"].rpartition(" in ")[2]) for one in found]

    assert [anomalies(day(number)[: 100 * number - 600]) for number in (8, 9, 10)] == [[]] * 3
    assert anomalies(day(10)) == []
    drifted = day(11).assign(origin="SFO")
    assert anomalies(drifted) == [("origin", "7 training files."), ("prediction", "3 earlier predictions.")]
    assert anomalies(drifted.assign(id=0), ignore="origin") == [("prediction", "3 earlier predictions.")]
