"""A day's work costs the same after many days. `make bench ARGS=years` has the real sizes."""

from pathlib import Path

import pytest

from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import promote, publish
from tests.support.counting import CountingStorage
from tests.support.data import points


@pytest.fixture
def storage(preprocess, s3, tmp_path):
    preprocess.storage, preprocess.defaults["store"] = CountingStorage(s3.client), str(tmp_path / "store")
    return preprocess.storage


def test_a_new_file_and_a_hit_cost_no_more_for_the_days_before(storage, preprocess, raw, monkeypatch):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)
    costs = []
    for days in (range(10), range(20, 120)):
        for day in days:
            raw(f"{day:03}.csv", points(2, day))
        for day in (days.stop - 1, days.stop, days.stop + 1):
            raw(f"{day:03}.csv", points(2, day))
            new = storage.counts(lambda: preprocess(source=raw.prefix))
        costs.append((new["requests"], storage.counts(lambda: preprocess(source=raw.prefix))["written"]))

    assert costs[1] == costs[0] and costs[0][1] < 2000


def test_a_promotion_costs_no_more_for_the_versions_before_and_needs_no_sound_index(storage, tmp_path):
    store, costs = Store(storage, str(tmp_path / "store")), []
    for number in range(80):
        uri = publish(store, store.uri(f"runs/{number}/checkpoints/0001-000001-step-1.ckpt"))
        costs.append(storage.counts(lambda uri=uri: promote(store, uri))["requests"])

    assert max(costs[-8:]) == max(costs[16:24]) < 20
    alias = Alias(store, "m", "production")
    history = alias.history()
    Path(alias.folder, "_index.gz").write_bytes(b"damaged")
    assert alias.history() == history and len(history) == 80


@pytest.mark.parametrize(
    "name", ["shop={shop}/dt=2026-01-{day:02}/a.csv", "{shop}_202601{day:02}.csv", "{shop}.{day:02}.csv"]
)
def test_files_that_sort_between_old_ones_rewrite_none_once_the_series_are_known(
    storage, preprocess, raw, monkeypatch, name
):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 16_000)

    def add(day):
        for shop in range(5):
            raw(name.format(shop=shop, day=day), points(10, day, first_id=1000 * shop + 10 * day))

    for day in range(1, 13):
        add(day)
    if "2026" not in name:
        preprocess(source=raw.prefix)
        add(13)
    before = preprocess.open(preprocess(source=raw.prefix))
    add(14)

    after = preprocess(source=raw.prefix)

    assert set(before.files()) < set(preprocess.open(after).files())
    assert preprocess.frame(after).id.is_monotonic_increasing
