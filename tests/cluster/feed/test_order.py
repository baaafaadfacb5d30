"""Seeded layouts of shards, read as the feed reads them. The shards are in memory, and a row is its own number."""

import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_provider_rayxla.cluster.feed import order, rows
from airflow_provider_rayxla.cluster.feed.permutation import Permutation
from airflow_provider_rayxla.store.datasets.dataset import Shard


def layout(seed):
    """Some shards are so large in bytes that an epoch has many windows, and a batch is gathered from many chunks."""
    chance, shards, first = random.Random(seed), [], 0
    for _ in range(chance.choice([1, 2, 5, 40])):
        size = chance.choice([1, 2, chance.randint(1, 60)])
        shards.append(Shard(str(first), size, 0, chance.choice([1, 1, 1 << 20, 200 << 20])))
        first += size
    world = chance.randint(1, min(5, first))
    batch = world * chance.randint(1, min(6, first // world))
    return SimpleNamespace(shards=shards, rows=first, world=world, batch=batch, steps=first // batch)


ORDERS = ["stored", "full", "windows"]


class Cache:
    def open(self, shard):
        return SimpleNamespace(columns={"id": int(shard.uri) + np.arange(shard.rows)})

    def open_part(self, shard, pick):
        return SimpleNamespace(columns={"id": int(shard.uri) + pick(None)})


def batches(data, rank, kind, *, epoch=0, first=0, window=25):
    where, key, own = (data.batch, data.world, rank), [7, epoch], data.batch // data.world
    sizes = [shard.rows for shard in data.shards]
    stretches = {
        "stored": lambda: order.in_order(data.shards, *where),
        "full": lambda: order.fully_shuffled(sizes, *where, key),
        "windows": lambda: order.windowed(sizes, *where, key, window),
    }[kind]()
    chunks = rows.Reader(Cache(), data.shards).read(stretches, first * own)
    return [batch["id"].tolist() for group in rows.batches(chunks, own) for batch in group]


def global_batches(data, kind, **options):
    ranks = [batches(data, rank, kind, **options) for rank in range(data.world)]
    return [[row for own in parts for row in own] for parts in zip(*ranks, strict=True)]


@pytest.mark.parametrize("kind", ORDERS)
def test_every_rank_takes_the_same_steps_and_no_row_comes_twice_in_an_epoch(kind):
    for seed in range(40):
        data = layout(seed)

        ranks = [batches(data, rank, kind, epoch=seed % 3) for rank in range(data.world)]

        sizes = [[len(batch) for batch in own] for own in ranks]
        assert sizes == [[data.batch // data.world] * data.steps] * data.world, seed
        served = {row for own in ranks for batch in own for row in batch}
        assert len(served) == data.steps * data.batch and served <= set(range(data.rows)), seed


@pytest.mark.parametrize("kind", ORDERS)
def test_a_resume_at_any_step_goes_on_with_the_same_batches(kind):
    for seed in range(40):
        data, chance = layout(seed), random.Random(seed)
        rank = chance.randrange(data.world)
        whole = batches(data, rank, kind, epoch=2)

        for first in {1, chance.randint(0, data.steps), data.steps - 1, data.steps}:
            assert batches(data, rank, kind, epoch=2, first=first) == whole[first:], (seed, first)


@pytest.mark.parametrize("kind", ["stored", "full"])
def test_the_global_batches_are_the_same_for_any_worker_count(kind):
    for seed in range(40):
        data = layout(seed)

        alone = global_batches(SimpleNamespace(**{**vars(data), "world": 1}), kind)

        assert global_batches(data, kind) == alone, seed
        assert kind == "full" or [row for batch in alone for row in batch] == list(range(data.steps * data.batch))


@pytest.mark.parametrize("shards", [100, 4, 1000])
@pytest.mark.parametrize(("kind", "world"), [("full", 1), ("windows", 1), ("windows", 2)])
def test_rows_stored_by_class_give_batches_with_as_many_classes_as_random_ones(kind, world, shards):
    """100 classes of 400 rows. The windows of all workers together hold a tenth of them."""
    size = 40_000 // shards
    stored = [Shard(str(first), size, 0, size) for first in range(0, 40_000, size)]
    data = SimpleNamespace(shards=stored, world=world, batch=128)
    random_batches = np.random.default_rng(0).permutation(40_000)[: 312 * 128].reshape(-1, 128)

    def classes(served):
        return np.mean([len({row // 400 for row in batch}) for batch in served])

    epochs = [global_batches(data, kind, epoch=epoch, window=2000 // world) for epoch in range(2)]

    assert epochs[0] != epochs[1]
    assert classes(epochs[0]) >= (0.98 if shards <= 128 or kind == "full" else 0.75) * classes(random_batches)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 1000, 65_537])
def test_a_permutation_has_every_number_once(size):
    assert sorted(Permutation(size, [size])[np.arange(size)].tolist()) == list(range(size))


def test_a_permutation_of_a_trillion_rows_takes_little_memory_and_tells_neighbours_apart():
    tracemalloc.start()
    values = Permutation(10**12, [0])[np.arange(10_000)] / 10**12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 100e6
    assert abs(values.mean() - 0.5) < 0.01 and abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03
