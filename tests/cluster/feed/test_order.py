"""Seeded layouts of shards, read as the feed reads them. The shards are in memory, and a row is its own number."""

import hashlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_provider_rayxla.cluster.feed import order, rows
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


def batches(data, rank, *, shuffle, epoch=0, first=0):
    where, own = (data.shards, data.batch, data.world, rank), data.batch // data.world
    stretches = order.shuffled(*where, 7, epoch) if shuffle else order.in_order(*where)
    cache = SimpleNamespace(open=lambda shard: SimpleNamespace(columns={"id": int(shard.uri) + np.arange(shard.rows)}))
    chunks = rows.read(cache, data.shards, stretches, first * own)
    return [batch["id"].tolist() for group in rows.batches(chunks, own) for batch in group]


@pytest.mark.parametrize("shuffle", [True, False])
def test_every_rank_takes_the_same_steps_and_no_row_comes_twice_in_an_epoch(shuffle):
    for seed in range(40):
        data = layout(seed)

        ranks = [batches(data, rank, shuffle=shuffle, epoch=seed % 3) for rank in range(data.world)]

        sizes = [[len(batch) for batch in own] for own in ranks]
        assert sizes == [[data.batch // data.world] * data.steps] * data.world, seed
        served = {row for own in ranks for batch in own for row in batch}
        assert len(served) == data.steps * data.batch and served <= set(range(data.rows)), seed


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_resume_at_any_step_goes_on_with_the_same_batches(shuffle):
    for seed in range(40):
        data, chance = layout(seed), random.Random(seed)
        rank = chance.randrange(data.world)
        whole = batches(data, rank, shuffle=shuffle, epoch=2)

        for first in {1, chance.randint(0, data.steps), data.steps - 1, data.steps}:
            assert batches(data, rank, shuffle=shuffle, epoch=2, first=first) == whole[first:], (seed, first)


def test_the_order_is_that_of_the_release_whose_runs_resume_in_the_middle_of_an_epoch():
    layouts = map(layout, range(12))

    epochs = [batches(data, rank, shuffle=True, epoch=1) for data in layouts for rank in range(data.world)]

    assert hashlib.sha256(repr(epochs).encode()).hexdigest()[:32] == "9cd39b7abe5821a1ddfaab241894a401"
