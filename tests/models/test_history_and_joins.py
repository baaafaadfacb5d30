"""A row's features are the same in training, in a batch job and in a service, and joined tables are read anew."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import ConfigurationError, DataError, SourceError
from tests.support import trips
from tests.support.trips import upload, upload_days
from tests.user_code import trip_features

pytestmark = [pytest.mark.directory_store, pytest.mark.slow]

CODE = {"trip_features.py": Path(trip_features.__file__).read_text()}
FEATURES = {"feature_columns": ["id"]}
GROUPS = {"group_by": "plane", "order_by": "at", "lookback": timedelta(days=2)}


def features(predictions):
    return np.stack(predictions.prediction)


@pytest.fixture
def weather(raw):
    upload_days(raw, range(6), "weather", trips.weather)
    return {"joins": [{"source": f"{raw.prefix}/weather/", "on": "origin", "as_of": "at"}]}


@pytest.fixture
def train(models, raw, weather):
    def train(**arguments):
        transform = "__import__('trip_features').for_a_model(f)"
        return models.train(f"{raw.prefix}/flights/", transform, files=CODE, **weather, **GROUPS, **arguments)

    return train


@pytest.mark.parametrize("declared", ["in training", "at prediction"])
def test_with_the_same_history_the_features_are_those_of_training_bit_for_bit(models, raw, train, declared):
    flights = upload_days(raw, range(6))
    # A flight's label is known only to those that are predicted later, so each plane has one flight to predict.
    last = flights[flights.id >= 5000].sort_values("at", kind="stable").drop_duplicates("plane", keep="last")
    rows, history = last.sample(frac=1, random_state=0).drop(columns=["delay", "distance"]), flights.drop(last.index)
    checkpoint = train(splits={"train": 0.7, "test": 0.3}, **(FEATURES if declared == "in training" else {}))
    late = FEATURES if declared == "at prediction" else {}
    trained = np.concatenate([np.stack(models.dataset.to_arrow(s).to_pandas().x) for s in ("train", "test")])
    expected = pd.DataFrame(trained, trained[:, 0].astype(int)).loc[rows.id].to_numpy()

    source, earlier = upload(raw, "new.csv", rows), upload(raw, "history.parquet", history.drop(columns="distance"))
    batch = models.batch(checkpoint, source=source, history=earlier, keep_columns=["id", "origin"], **late)
    predictor = checkpoint.predictor(**late)
    served = predictor.predict(rows, ["id", "origin"], history=history)
    one = predictor.predict(
        rows.iloc[0].to_dict(), history=history[history.plane == rows.plane.iloc[0]].to_dict("records")
    )

    assert (
        expected[:, 1].any() and batch.id.tolist() == rows.id.tolist() and batch.origin.tolist() == rows.origin.tolist()
    )
    assert features(batch).tobytes() == features(served).tobytes() == expected.tobytes()
    assert features(one).tobytes() == expected[:1].tobytes()


def test_predicting_without_history_or_with_a_wrong_one_is_refused(models, raw, train):
    flights, rows = upload_days(raw, range(5)), trips.day(5).drop(columns="delay")
    checkpoint, source = train(**FEATURES), upload(raw, "new.csv", rows)
    predictor = checkpoint.predictor()

    def batch(history=None):
        return models.batch(checkpoint, source=source, history=history)

    for predict in (batch, lambda history=None: predictor.predict(rows, history=history)):
        with pytest.raises(ConfigurationError, match=r"needs history: the last 2 days of.*same 'plane'.*history=\[\]"):
            predict()
        with pytest.raises(DataError, match="The history lacks 'delay'"):
            predict(flights.drop(columns="delay"))
        with pytest.raises(DataError, match="The history has 2 of the rows to predict on"):
            predict(pd.concat([flights, trips.day(5)[:2]]))
        with pytest.raises(DataError, match=r"history ends at 2026-03-02.*first row to predict on is at 2026-03-06"):
            predict(flights[:120])
        assert not features(predict([]))[:, 1].any()
    assert features(batch([f"{raw.prefix}/flights/", source])).tobytes() == features(batch(flights)).tobytes()


def test_a_transform_that_would_drop_the_rows_to_predict_on_is_refused_in_preprocessing(models, raw):
    upload_days(raw, range(3))
    transform = "f.assign(x=f.groupby('plane').delay.shift()).dropna(subset='delay')[['x', 'delay']]"

    with pytest.raises(ConfigurationError, match="must accept and keep rows in which that is null"):
        models.train(raw.prefix, transform, group_by="plane", order_by="at", **FEATURES)


def test_a_label_that_no_feature_uses_is_not_needed_in_the_history(models, raw):
    flights = upload_days(raw, range(3))
    lagged = "f.assign(x=f.groupby('plane').distance.shift().fillna(0))"
    transform = f"{lagged}.query('delay > 0')[['x', 'delay']] if 'delay' in f else {lagged}[['x']]"
    checkpoint = models.train(raw.prefix, transform, group_by="plane", order_by="at", feature_columns="distance")
    rows = flights.drop(columns="delay")

    found = checkpoint.predictor().predict(rows[120:], history=rows[:120])

    expected = trip_features.lag(flights.sort_values("at", kind="stable")).sort_index()["last"].fillna(0)
    assert found.prediction.tolist() == expected[120:].tolist()


def test_a_champion_is_evaluated_on_rows_that_see_their_past_in_other_splits(models, raw, train, weather):
    upload_days(raw, range(4))
    checkpoint = train()
    upload_days(raw, [4, 5])
    split = {"split_time_by": "at", "splits": {"train": None, "test": "2026-03-06"}}
    other = models.preprocess(source=f"{raw.prefix}/flights/", **split)

    found = models.evaluated_rows(checkpoint, other, "test").to_arrow("test")

    train(**split)
    np.testing.assert_allclose(np.stack(found.to_pandas().x), np.stack(models.dataset.to_arrow("test").to_pandas().x))


@pytest.fixture
def temperatures(models, raw, weather):
    upload_days(raw, range(6))
    return models.train(f"{raw.prefix}/flights/", "{'x': f.temp.to_numpy()}", **weather, **FEATURES)


def expected_temperatures(rows, *days):
    table = pd.concat(map(trips.weather, days)).sort_values("at")
    return pd.merge_asof(rows.sort_values("at"), table, on="at", by="origin").sort_values("id").temp.tolist()


def test_a_prediction_reads_the_table_as_it_is_now_and_fails_while_that_is_out_of_date(models, raw, temperatures):
    rows, predictor = trips.day(6), temperatures.predictor()
    source = upload(raw, "new.csv", rows)
    for predict in (lambda: models.batch(temperatures, source=source), lambda: predictor.predict(rows)):
        with pytest.raises(DataError, match=r"of 60 rows .* no match, or only one that is .* old, in the joined table"):
            predict()
    stale = models.batch(temperatures, source=source, allow_unmatched_rows=True)
    assert stale.prediction.tolist() == expected_temperatures(rows, 5)

    upload_days(raw, [6], "weather", trips.weather)
    predictor.refresh()

    expected = expected_temperatures(rows, 6)
    assert models.batch(temperatures, source=source).prediction.tolist() == expected
    assert predictor.predict(rows).prediction.tolist() == expected
    with pytest.raises(DataError, match=r"60 of 60 rows \(100%\) find no match in"):
        predictor.predict(rows.assign(origin="SFO"))


def test_evaluation_reads_a_table_that_has_changed_since_the_dataset_was_made(models, raw, temperatures):
    dataset = {"dataset_uri": models.dataset.uri}
    assert models.evaluated_rows(temperatures, dataset, "train").uri == models.dataset.uri

    upload(raw, "weather/000.parquet", trips.weather(0).assign(temp=99.0))

    found = models.evaluated_rows(temperatures, dataset, "train").to_arrow().to_pandas().x
    assert (found[:60] == 99).all() and found[60:].equals(models.dataset.to_arrow().to_pandas().x[60:])


def test_a_request_may_bring_the_joined_columns_or_the_table_may_be_elsewhere(models, raw, temperatures, tmp_path):
    rows, path = trips.day(9), tmp_path / "forecast.csv"
    trips.weather(9).to_csv(path, index=False)
    assert temperatures.predictor().predict(rows.assign(temp=3)).prediction.tolist() == [3] * 60
    models.storage.delete([entry.uri for entry in models.storage.list(f"{raw.prefix}/weather/")])

    with pytest.warns(UserWarning, match="each request must bring its columns"):
        predictor = temperatures.predictor()

    assert predictor.predict(rows.assign(temp=3.5)).prediction.tolist() == [3.5] * 60
    with pytest.raises(SourceError, match="could not be read"):
        predictor.predict(rows)
    expected = expected_temperatures(rows, 9)
    assert temperatures.predictor(join_sources=[path]).predict(rows).prediction.tolist() == expected
    assert models.batch(temperatures, source=rows, join_sources=[trips.weather(9)]).prediction.tolist() == expected


def test_a_table_of_prices_does_not_count_as_out_of_date_and_a_dataframe_is_exported(models, raw, tmp_path):
    upload_days(raw, range(6))
    prices = pd.DataFrame({"at": [trips.START, trips.START + pd.Timedelta(days=2)], "x": [1.0, 2.0]})
    checkpoint = models.train(raw.prefix, "f[['x']]", joins=[{"source": prices, "as_of": "at"}], **FEATURES)

    exported = open_checkpoint(checkpoint.export(tmp_path / "model"))

    assert exported.record.recipe.preparation.joins[0].source[0].startswith(str(tmp_path / "model"))
    assert exported.predictor().predict(trips.day(400)).prediction.tolist() == [2.0] * 60
    assert models.batch(checkpoint, source=trips.day(400)).prediction.tolist() == [2.0] * 60
