import os
import shutil
import signal
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from airflow_provider_rayxla.cluster.feed import mixing
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.cluster.feed.rows import WeightedReader
from airflow_provider_rayxla.cluster.feed.shard_cache import LIMIT_VARIABLE, ShardCache
from airflow_provider_rayxla.errors import ConfigurationError, DataError, StoreError, UserCodeError
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.datasets import batch_checks
from airflow_provider_rayxla.store.node_cache import FOLDER_VARIABLE
from airflow_provider_rayxla.usercode.batching import Batching
from tests.support.datasets import make_dataset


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


def feed(dataset, world=1, rank=0, position=(0, 0), collate=None, batch=24, window=None, workers=None):
    made = TrainingFeed(dataset, "train", batch, world, Batching(5, rank, collate))
    made.position, made.mixing, made.collate_workers = lambda: position, Mixing(window), workers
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


def test_starting_at_a_step_makes_none_of_the_earlier_batches(dataset):
    seen = []

    batches = ids(feed(dataset, position=(3, 110), collate=lambda columns, **_: seen.append(1) or columns))

    assert len(seen) == 23
    assert batches == ids(feed(dataset, position=(3, 0)))[110:]


def test_a_nodes_workers_download_each_shard_once_and_list_the_cache_once(dataset):
    workers = [feed(dataset, 2, 0), feed(dataset, 2, 1)]

    threads = [threading.Thread(target=list, args=(worker,)) for worker in workers]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    assert sum(worker.cache.downloads for worker in workers) == 64
    assert sum(worker.cache.listings for worker in workers) == 1


def test_a_split_ten_times_the_cache_is_mixed_in_windows_that_fit_it(dataset, node_folder):
    shards = dataset.shards("train")
    size = sum(shard.decoded_size for shard in shards)
    chosen = mixing.best_for(shards, size // 10, workers_on_node=2)

    batches = [one for rank in range(2) for one in ids(feed(dataset, 2, rank, window=chosen.window_rows))]

    assert (chosen.window_rows, mixing.best_for(shards, size, 2).window_rows) == (79, None)
    assert len({row for batch in batches for row in batch}) == 133 * 24
    assert np.mean([len({row // 50 for row in batch}) for batch in batches]) > 10
    assert {path.suffix for path in node_folder.iterdir()} <= {".lock", ""}


def test_the_cache_stays_within_its_limit_and_is_not_listed_for_each_download(dataset, node_folder, monkeypatch):
    cache, shards = ShardCache(dataset.store.storage), dataset.shards("train")
    held = cache.open(shards[0])
    limit = 30 * next(node_folder.glob("*.shard")).stat().st_size
    monkeypatch.setenv(LIMIT_VARIABLE, str(limit))

    for shard in shards[1:]:
        cache.open(shard)
        assert sum(path.stat().st_size for path in node_folder.glob("*.shard")) <= limit

    assert cache.downloads == 64 and cache.listings <= 16
    cache.open(shards[0]), cache.open(shards[-1])
    assert cache.downloads == 64 and held.columns["id"][0] == 0


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]],
    ids=["emptied", "cut short", "one bit"],
)
def test_a_damaged_file_on_the_node_is_fetched_again(dataset, node_folder, damage):
    expected = [batch["image"].tolist() for batch in feed(dataset)]
    for path in sorted(node_folder.glob("*.shard"))[:3]:
        path.write_bytes(damage(path.read_bytes()))
    again = feed(dataset)

    assert [batch["image"].tolist() for batch in again] == expected
    assert again.cache.downloads == 3


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text(""), lambda path: path.unlink()], ids=["emptied", "removed"]
)
def test_a_damaged_folder_on_the_node_is_made_again(damage):
    def made():
        folder = node_cache.made_once("code", "abc", lambda folder: (folder / "model.py").write_text("code"))
        os.close(node_cache._held.pop(folder))
        return folder / "model.py"

    damage(made())

    assert made().read_text() == "code"


def weighted(tmp_path, weights, world=1, window=None, **options):
    dataset = make_dataset(tmp_path / "store", 40, train={"id": np.arange(len(weights)), "w": weights})
    feeds = [feed(dataset, world, rank, batch=20, window=window, **options) for rank in range(world)]
    shares = [
        WeightedReader(one.cache, one.shards, "w").totals_of(range(rank, len(one.shards), world))
        for rank, one in enumerate(feeds)
    ]
    for one in feeds:
        one.weigh_by("w", lambda own: shares)
    return [[row for own in parts for row in own] for parts in zip(*map(ids, feeds), strict=True)]


@pytest.mark.parametrize(("world", "window"), [(1, None), (2, None), (1, 50), (2, 50)])
def test_rows_are_drawn_as_often_as_their_weights_say_all_through_the_epoch_and_a_resume_goes_on(
    tmp_path, world, window
):
    # A rare class at the end has half of the weight. Some rows, and one whole shard, have none.
    weights = np.where(np.arange(400) >= 390, 30.0, np.arange(400) >= 90)

    batches = weighted(tmp_path, weights, world, window)

    drawn, expected = Counter(row for batch in batches for row in batch), weights / weights.sum() * 400
    assert all(np.floor(count) <= drawn[row] <= np.ceil(count) for row, count in enumerate(expected))
    assert all(3 <= sum(row >= 390 for row in batch) <= 17 for batch in batches)
    assert weighted(tmp_path, weights, world, window, position=(0, 7)) == batches[7:]
    assert weighted(tmp_path, weights, world, window, position=(1, 0)) != batches


@pytest.mark.parametrize(("wrong", "words"), [(-1.0, "has -1.0"), (np.inf, "has inf"), (0.0, "sums to 0")])
def test_weights_that_give_no_chances_are_refused(tmp_path, wrong, words):
    with pytest.raises(DataError, match=words):
        weighted(tmp_path, np.full(40, wrong))


def test_batches_are_the_same_from_any_number_of_processes_even_with_the_global_generators(dataset):
    def collate(columns, *, training, rng):
        return os.getpid(), columns["id"], torch.tensor(rng.random()), torch.rand(())

    def made(workers, first=100):
        batches = list(feed(dataset, position=(0, first), collate=collate, workers=workers))
        return {batch[0] for batch in batches}, [[value.tolist() for value in batch[1:]] for batch in batches]

    (here, in_thread), (_, one), (others, three) = made(None), made(1), made(3)

    assert here == {os.getpid()} and len(others - here) == 3
    assert one == three and three[10:] == made(2, first=110)[1]
    assert [batch[:2] for batch in in_thread] == [batch[:2] for batch in three]


@pytest.mark.parametrize(
    ("collate", "words"),
    [
        (lambda columns, **_: 1 / 0, r"(?s)ZeroDivisionError in collate.*test_feed\.py"),
        (lambda columns, **_: os.kill(os.getpid(), signal.SIGKILL), "A process that runs collate died"),
        (lambda columns, **_: lambda: None, "in collate: Can't pickle"),
    ],
    ids=["raises", "crashes", "returns what cannot be sent"],
)
def test_what_goes_wrong_in_a_process_of_collate_is_the_error(dataset, collate, words):
    with pytest.raises(UserCodeError, match=words):
        list(feed(dataset, collate=collate, workers=2))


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

    (batch,) = EvaluationFeed(dataset, "train", 2, Batching(0, 0, lambda columns, **_: columns))

    assert (batch["text"].tolist(), batch["blob"].tolist()) == (["a", None], [b"x", b"y"])
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1], [2, 3]]
    np.testing.assert_equal(batch["count"], [1, np.nan])
    with pytest.raises(DataError, match=r"'text' \(1 nulls\), 'tokens' \(list.*'blob' \(binary\), 'count' \(1 nulls"):
        batch_checks.check_tensors(dataset.columns)


def test_an_error_in_collate_or_a_damaged_shard_reaches_the_training_thread(dataset, node_folder):
    with pytest.raises(ZeroDivisionError):
        list(feed(dataset, position=(0, 132), collate=lambda columns, **_: 1 / 0))

    shutil.rmtree(node_folder)
    for uri in dataset.files():
        dataset.store.storage.write(uri, bytes(dataset.store.storage.stat(uri).size))
    with pytest.raises(StoreError, match="missing or damaged"):
        list(feed(dataset))


def test_too_few_rows_and_a_batch_that_does_not_divide_are_refused(dataset):
    with pytest.raises(DataError, match="3200 rows, fewer than one batch of 4096"):
        batch_checks.check_training_rows(dataset, 4096)
    with pytest.raises(ConfigurationError, match="multiple of 6"):
        batch_checks.check_batch_size(16, replace(Shape("xla-cpu"), num_workers=3, devices_per_worker=2))


@pytest.mark.parametrize("size", [7, 24, 5000])
def test_evaluation_has_every_row_once_and_can_skip_to_any_batches(dataset, size):
    evaluation = EvaluationFeed(dataset, "train", size, Batching(0, 0))
    batches, some = ids(evaluation), sorted({0, *range(len(evaluation) // 2, len(evaluation))})

    assert [row for batch in batches for row in batch] == dataset.to_arrow("train")["id"].to_pylist()
    assert list(map(len, batches)) == list(map(evaluation.rows_in, range(len(evaluation))))
    assert ids(evaluation.select(some)) == [batches[index] for index in some]
