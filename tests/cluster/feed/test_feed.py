import random
import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from airflow_provider_rayxla.cluster.feed import order
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.cluster.feed.shard_cache import LIMIT_VARIABLE
from airflow_provider_rayxla.errors import ConfigurationError, DataError, StoreError
from airflow_provider_rayxla.protocol.dataset import Shard
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.datasets import batch_checks
from airflow_provider_rayxla.store.node_cache import FOLDER_VARIABLE
from airflow_provider_rayxla.usercode.batching import Batching
from tests.support.datasets import make_dataset


def rows_of(stretches):
    located = [stretch.locate() for stretch in stretches]
    assert [len(owners) for owners, _ in located] == [stretch.rows for stretch in stretches]
    return [pair for owners, places in located for pair in zip(owners.tolist(), places.tolist(), strict=True)]


def random_layout(seed):
    chance = random.Random(seed)
    shards = [Shard("", chance.randint(1, 90), 0, chance.choice([1, 200 << 20])) for _ in range(chance.randint(4, 60))]
    world = chance.randint(1, 4)
    return shards, world * chance.randint(1, 5), world


@pytest.mark.parametrize("seed", range(40))
def test_ranks_get_equal_disjoint_shares_that_depend_only_on_seed_and_epoch(seed):
    shards, batch, world = random_layout(seed)
    total = sum(shard.rows for shard in shards)

    def epoch(number, seed=1):
        return [rows_of(order.shuffled(shards, batch, world, rank, seed, number)) for rank in range(world)]

    shares = epoch(0)
    assert {len(share) for share in shares} == {total // batch * batch // world}
    assert len({row for share in shares for row in share}) == total - total % batch
    assert shares == epoch(0) and shares != epoch(1) and shares != epoch(0, seed=2)


@pytest.mark.parametrize("seed", range(40))
def test_without_shuffling_the_global_batches_are_the_datasets_order_and_evaluation_has_every_row(seed):
    shards, batch, world = random_layout(seed)
    everything = [(index, place) for index, shard in enumerate(shards) for place in range(shard.rows)]
    shares, own = [rows_of(order.in_order(shards, batch, world, rank)) for rank in range(world)], batch // world

    merged = [row for at in range(0, len(shares[0]), own) for share in shares for row in share[at : at + own]]

    assert merged == everything[: len(everything) // batch * batch]
    assert [row for rank in range(world) for row in rows_of(order.every_row(shards, world, rank))] == everything


def test_rows_are_mixed_across_shards_and_within_them():
    first = rows_of(order.shuffled([Shard("", 1000, 0, 1)] * 12, 100, 1, 0, 0, 0))[:100]

    assert len({shard for shard, _ in first}) >= 10
    assert max(place for _, place in first) > 900


@pytest.fixture(autouse=True)
def node_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "node"))
    return tmp_path / "node" / "shards"


@pytest.fixture
def dataset(tmp_path):
    """64 shards of 50 rows."""
    ids = np.arange(3200)
    columns = {"id": ids, "image": np.tile(ids.astype(np.int16)[:, None, None], (1, 3, 2)), "odd": ids % 2 == 1}
    return make_dataset(tmp_path / "store", train=columns, rows_per_shard=50)


def feed(dataset, world=1, rank=0, position=(0, 0), collate=None, batch=24):
    made = TrainingFeed(dataset, "train", batch, world, Batching(5, rank, collate))
    made.position = lambda: position
    return made


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def test_batches_have_one_shape_and_columns_keep_their_shape_and_type(dataset):
    batches = [batch for rank in range(2) for batch in feed(dataset, 2, rank)]

    assert len(batches) == 2 * len(feed(dataset, 2)) == 2 * 133
    assert len({row for batch in ids(batches) for row in batch}) == 133 * 24
    for batch in batches:
        assert (batch["image"].shape, batch["image"].dtype) == ((12, 3, 2), torch.int16)
        assert torch.equal(batch["image"][:, 2, 1].long(), batch["id"]) and torch.equal(
            batch["odd"], batch["id"] % 2 == 1
        )


def test_starting_at_a_step_reads_none_of_the_earlier_batches(dataset):
    seen = []
    late = feed(dataset, position=(3, 110), collate=lambda columns, **_: seen.append(1) or columns)

    batches = ids(late)

    assert (late.cache.downloads, len(seen)) == (16, 23)
    assert batches == ids(feed(dataset, position=(3, 0)))[110:]


def test_a_node_downloads_about_its_own_share_and_its_workers_share_it(dataset):
    workers = [feed(dataset, 4, 1), feed(dataset, 4, 1)]

    threads = [threading.Thread(target=list, args=(worker,)) for worker in workers]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    assert 16 <= sum(worker.cache.downloads for worker in workers) <= 17


def test_a_dataset_larger_than_the_cache_streams_through_it(dataset, node_folder, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_SHARDS", 2)
    monkeypatch.setenv(LIMIT_VARIABLE, "20000")
    most, seen = 0, set()

    for batch in feed(dataset):
        seen.update(batch["id"].tolist())
        most = max(most, len(list(node_folder.glob("*.arrow"))))

    assert len(seen) == 133 * 24
    assert 0 < most < 16


def test_collate_runs_off_the_training_thread_with_randomness_that_a_resume_repeats(dataset):
    def collate(columns, *, training, rng):
        return training, threading.current_thread() is threading.main_thread(), rng.integers(1 << 60)

    def draws(**options):
        return list(feed(dataset, collate=collate, **options))

    first = draws()
    assert {(training, on_main) for training, on_main, _ in first} == {(True, False)}
    assert draws(position=(0, 100)) == first[100:]
    assert len({*first, *draws(position=(1, 0)), *draws(world=2, rank=1)}) == 3 * 133


def test_collate_gets_columns_of_any_type(tmp_path):
    table = pa.table({"text": ["a", None], "tokens": [[1], [2, 3]], "blob": [b"x", b"y"], "count": [1, None]})
    dataset = make_dataset(tmp_path / "store", train=table, rows_per_shard=1)

    (batch,) = EvaluationFeed(dataset, "train", 2, 1, Batching(0, 0, lambda columns, **_: columns))

    assert (batch["text"].tolist(), batch["blob"].tolist()) == (["a", None], [b"x", b"y"])
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1], [2, 3]]
    np.testing.assert_equal(batch["count"], [1, np.nan])
    with pytest.raises(DataError, match=r"'text' \(1 nulls\), 'tokens' \(list.*'blob' \(binary\), 'count' \(1 nulls"):
        batch_checks.check_tensors(dataset.columns)


def test_an_error_in_collate_or_a_damaged_shard_reaches_the_training_thread(dataset):
    with pytest.raises(ZeroDivisionError):
        list(feed(dataset, position=(0, 132), collate=lambda columns, **_: 1 / 0))

    for uri in dataset.files():
        dataset.store.storage.write(uri, bytes(dataset.store.storage.stat(uri).size))
    with pytest.raises(StoreError, match="missing or damaged"):
        list(feed(dataset))


def test_too_few_rows_and_a_batch_that_does_not_divide_are_refused(dataset):
    with pytest.raises(DataError, match="3200 rows, fewer than one batch of 4096"):
        batch_checks.check_training_rows(dataset, 4096)
    with pytest.raises(ConfigurationError, match="multiple of 6"):
        batch_checks.check_batch_size(16, replace(Shape("xla-cpu"), num_workers=3, devices_per_worker=2))
