import pytest

from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.training import Trainings
from tests.user_code.features import encode


@pytest.fixture
def trainings(groups, tmp_path):
    """`trainings(shape)` trains on 200 rows: 12 batches of 16 in each epoch."""
    root = tmp_path / "store"
    dataset = make_dataset(root, rows_per_shard=45, train=encode(points(200)), val=encode(points(30, seed=1)))

    def on(shape, **defaults):
        strategy, ranks = groups(shape)
        feed = {} if "datamodule" in defaults else {"dataset_uri": dataset.uri, "global_batch_size": 16}
        return Trainings(root, ranks, strategy, **{**feed, "trainer_kwargs": {"max_epochs": 2}, **defaults})

    return on
