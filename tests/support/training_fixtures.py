"""Fixtures that train on groups of ranks. A folder's `conftest.py` imports them."""

import copy

import pytest

from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.training import Trainings
from tests.user_code.features import encode


def _trainings_in(root, groups):
    dataset = make_dataset(root, rows_per_shard=45, train=encode(points(200)), val=encode(points(30, seed=1)))

    def on(shape, **defaults):
        strategy, ranks = groups(shape)
        feed = {} if "datamodule" in defaults else {"dataset_uri": dataset.uri, "global_batch_size": 16}
        return Trainings(root, ranks, strategy, **{**feed, "trainer_kwargs": {"max_epochs": 2}, **defaults})

    return on


@pytest.fixture
def trainings(groups, tmp_path):
    """`trainings(shape)` trains on 200 rows, which make 12 batches of 16 in each epoch, in the test's own store."""
    return _trainings_in(tmp_path / "store", groups)


@pytest.fixture(scope="session")
def trained(groups, tmp_path_factory):
    """`trained(shape, model, **options)` is the result of an uninterrupted run on the same rows as `trainings`.

    Each such run is made once and serves all tests, so a test must not change its files.
    """
    on, results = _trainings_in(tmp_path_factory.mktemp("trained") / "store", groups), {}

    def result(shape, model, **options):
        key = repr((shape, model, sorted(options.items())))
        if key not in results:
            results[key] = on(shape, **options)(model)
        return copy.deepcopy(results[key])

    return result
