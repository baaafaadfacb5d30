"""The cache's rules that need real Ray tasks or a real scheduler. The others are in tests/store."""

import pytest

from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from tests.support import data, trips
from tests.support.proxy import CUT, Proxy
from tests.support.tasks import Task


def test_a_hit_needs_no_cluster_a_new_file_is_processed_alone_and_an_error_names_its_file(
    airflow, ray_cluster, s3, store
):
    raw = data.raw_prefix()
    for day in range(2):
        data.put(s3, f"{raw}/{day}.csv", data.points(100, day, first_id=100 * day))
    options = {"store": store, "source": raw, "transform": "features:centre", "splits": {"train": 0.7, "val": 0.3}}

    def run(**more):
        return Task(airflow, "RayPreprocessOperator", **options, fit="features:fit_mean", deferrable=True, **more)

    first = run().result()
    assert Dataset.open(Storage(s3.client), first["dataset_uri"]).state["rows"] == first["rows_by_split"]["train"]
    with Proxy(ray_cluster.url) as down:
        down.fault = lambda method, path: CUT
        airflow.add_connection("down", conn_type="ray", host=down.url)
        assert run(ray_conn_id="down").result()["dataset_uri"] == first["dataset_uri"]
    assert down.requests == []

    data.put(s3, f"{raw}/2.csv", data.points(100, 2, first_id=200))
    second = run(state_from=first).result()
    assert (second["cache"], second["files_processed"], sum(second["rows_by_split"].values())) == ("partial", 1, 300)

    data.put(s3, f"{raw}/3.csv", data.points(10).drop(columns="y"))
    # Each split is a unit of work of its own, so the error comes through Ray Data.
    options |= {"source": {"train": f"{raw}/2.csv", "val": f"{raw}/3.csv"}, "splits": None}
    failed = run(state_from=first)
    assert failed.error()["message"] == f"KeyError in the transform of {raw}/3.csv: 'y'"
    assert "in centre" in failed.error()["traceback"]
    assert failed.log().count("3.csv: 'y'") == 1


def test_fit_gets_every_digit_of_long_ids_beside_a_null(airflow, s3, store):
    ids = [2**60 + 1, None, 7, 2**60 + 3]
    source = [{"id": value, "ids": [value]} for value in ids]

    result = Task(airflow, "RayPreprocessOperator", store=store, source=source, fit="features:fit_ids").result()

    state = Dataset.open(Storage(s3.client), result["dataset_uri"]).state
    assert state == dict.fromkeys(state, sorted(str(value) for value in ids if value)) and len(state) == 5


@pytest.mark.long
def test_a_shuffle_starts_over_with_all_files_when_a_group_comes_back_from_before_its_lookback(airflow, s3, store):
    raw = data.raw_prefix()

    def put(day, *planes):
        rows = trips.day(day, len(planes)).assign(plane=planes)
        data.put(s3, f"{raw}/{day:03}.csv", rows)

    options = {"source": raw, "transform": "trip_features:lag", "group_by": "plane", "order_by": "at"}
    for day in range(230):
        put(day, "a", "away" if day < 2 else "b")
    first = Task(airflow, "RayPreprocessOperator", store=store, lookback=105 * 86400, **options).result()
    put(230, "a", "away")

    second = Task(airflow, "RayPreprocessOperator", store=store, lookback=105 * 86400, **options)

    assert first["rows_by_split"] == {"train": 460}
    assert "reaches further back" in second.error()["message"] and "Reading all earlier files" in second.log()
