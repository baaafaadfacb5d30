"""Accuracy after one epoch on 100 classes that are stored one after another, against the same rows in random order."""

import numpy as np
import torch

from airflow_provider_rayxla.cluster.feed import mixing
from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode.batching import Batching
from benchmarks.feed import publish
from benchmarks.harness import report

CLASSES, IN_A_CLASS, BATCH = 100, 4000, 256


def rows_of(labels, random):
    centres = np.random.default_rng(1).normal(size=(CLASSES, 64)) * 0.36
    return {"x": (centres[labels] + random.normal(size=(len(labels), 64))).astype(np.float32), "y": labels}


def train(dataset, world, room, seed, held_out):
    """Returns the accuracy, and the mean number of classes in a global batch. `room` is the node's cache."""
    feeds = [TrainingFeed(dataset, "train", BATCH, world, Batching(seed, rank)) for rank in range(world)]
    for feed in feeds:
        feed.mixing = mixing.best_for(feed.shards, room, world)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES))
    optimizer, classes = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for parts in zip(*feeds, strict=True):
        x, y = (torch.cat([part[name] for part in parts]) for name in "xy")
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        classes.append(len(y.unique()))
    return 100 * (model(torch.from_numpy(held_out["x"])).argmax(1).numpy() == held_out["y"]).mean(), np.mean(classes)


def run(bench):
    torch.set_num_threads(1)
    random, store = np.random.default_rng(0), Store(bench.storage, bench.new_store())
    table = columns.from_batch(rows_of(np.repeat(np.arange(CLASSES), IN_A_CLASS), random))
    held_out = rows_of(np.tile(np.arange(CLASSES), 200), random)
    by_class, at_random = (
        publish(store, train=[rows.slice(at, IN_A_CLASS) for at in range(0, len(rows), IN_A_CLASS)])
        for rows in (table, table.take(random.permutation(len(table))))
    )

    def rounds(dataset, world, room):
        return zip(*(train(dataset, world, room, seed, held_out) for seed in range(bench.rounds)), strict=True)

    best, most = rounds(at_random, 1, 2 * table.nbytes)
    for name, world, share in (("fits", 2, 2), ("a tenth, 1 worker", 1, 0.1), ("a tenth, 2 workers", 2, 0.1)):
        accuracy, classes = rounds(by_class, world, int(table.nbytes * share))
        report(f"Shuffle, cache {name}: accuracy", accuracy, best, "within noise", unit="%")
        report(f"Shuffle, cache {name}: classes in a batch", classes, most, "at least 0.9 where it fits", unit="")
    bench.remove(store.root)
