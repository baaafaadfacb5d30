"""An id, a label or an index that is out of range fails on XLA, as it does in PyTorch."""

import lightning
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from airflow_provider_rayxla.errors import DataError
from tests.strategies import scenarios
from tests.support.ranks import RankError

# `x` is 3 by 3, and `ids` has three values.
USES = {
    "embedding": lambda x, ids: functional.embedding(ids, x),
    "embedding_bag": lambda x, ids: functional.embedding_bag(ids[None], x),
    "cross_entropy": lambda x, ids: functional.cross_entropy(x, ids),
    "cross_entropy of pixels": lambda x, ids: functional.cross_entropy(x[None, :, None], ids[None, None]),
    "cross_entropy, smoothed": lambda x, ids: functional.cross_entropy(x, ids, label_smoothing=0.1),
    "binary_cross_entropy": lambda x, ids: functional.binary_cross_entropy(x[0].sigmoid(), ids / 2),
    "one_hot": lambda x, ids: functional.one_hot(ids, 3),
    "gather": lambda x, ids: x.gather(1, ids[:, None]),
    "index_select": lambda x, ids: x.index_select(0, ids),
    "brackets": lambda x, ids: x[:, ids],
    "assignment": lambda x, ids: x.clone().index_put_((ids,), x),
    "assignment in brackets": lambda x, ids: (y := x.clone(), y.__setitem__(ids, 5.0))[0],
    "scatter_add": lambda x, ids: x[0].scatter_add(0, ids, x[1]),
    "index_add": lambda x, ids: x.index_add(0, ids, x),
    "take": lambda x, ids: x[0].take(ids),
}


def use(name, value, device):
    from airflow_provider_rayxla.upstream import xla_bounds

    xla_bounds.forget()
    try:
        results = [USES[name](torch.eye(3).to(device), torch.tensor([0, one, 2]).to(device)) for one in (value, 1)]
        xla_bounds.check()
    except (DataError, IndexError, RuntimeError):
        return "refused"
    return [result.cpu().tolist() for result in results]


@pytest.mark.parametrize("name", USES)
def test_xla_refuses_the_values_that_pytorch_refuses(groups, name):
    ranks, values = groups("ddp-1-worker")[1], (2, 3, -1, -4, -100)

    found, expected = ([ranks.run(use, name, value, device)[0] for value in values] for device in ("xla", "cpu"))

    assert [one == "refused" for one in found] == [one == "refused" for one in expected]
    assert found[1] == "refused"
    torch.testing.assert_close(found[0], expected[0], atol=1e-5, rtol=0)


class Vocabulary(lightning.LightningModule):
    def __init__(self, rows=4):
        super().__init__()
        self.words, self.rows = torch.nn.Embedding(3, 2), rows

    def training_step(self, ids):
        return self.words(ids).sum()

    validation_step = test_step = predict_step = training_step

    def train_dataloader(self):
        """Only one batch, and so only one rank, has an id that the embedding lacks."""
        return DataLoader([0, 1, 2, self.rows - 1, 0, 1, 2, 0], batch_size=2)

    test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("shape", ["ddp-2-workers", "fsdp-4-devices"])
def test_no_checkpoint_is_published_after_a_new_id(trainings, shape):
    train = trainings(shape, datamodule=None, trainer_kwargs={"max_epochs": 2, "limit_val_batches": 0})

    with pytest.raises(RankError, match="DataError: An id for an embedding of 3 rows was 3, but must be from 0 to 2"):
        train(f"{__name__}:Vocabulary", run="grown")

    assert list(train.run("grown").checkpoints()) == []


@pytest.mark.parametrize("shape", ["fsdp-4-devices", "ddp-4-devices"])
def test_an_embedding_trains_on_batches_that_do_not_divide_over_the_devices(groups, shape):
    def fit(strategy):
        torch.manual_seed(0)
        model, ids = Vocabulary(), DataLoader([0, 1, 2, 2, 1, 1, 0], batch_size=5)
        model.head = torch.nn.Linear(2, 8)
        model.training_step = lambda ids: model.head(model.words(ids)).square().mean()
        scenarios.trainer(strategy, limit_val_batches=0, use_distributed_sampler=False).fit(model, ids)
        return model.state_dict()

    strategy, ranks = groups(shape)

    torch.testing.assert_close(ranks.run(fit, strategy)[0], fit(None))


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_nothing_is_scored_or_predicted_from_it(groups, stage):
    with pytest.raises(RankError, match="DataError: An id for an embedding"):
        groups("ddp-1-worker")[1].run(lambda: getattr(scenarios.trainer("ddp"), stage)(Vocabulary()))


def reads_by_step():
    import torch_xla.debug.metrics as met

    counts = []

    class Counts(lightning.Callback):
        def on_train_batch_end(self, *_):
            counts.append([(met.metric_data(name) or [0])[0] for name in ("TransferFromDeviceTime", "CompileTime")])

    scenarios.trainer("ddp", callbacks=[Counts()], limit_val_batches=0).fit(Vocabulary(rows=3))
    return counts


def test_a_step_neither_waits_for_the_check_nor_is_compiled_again(groups):
    (counts,) = groups("ddp-1-worker")[1].run(reads_by_step)

    assert counts[1] == counts[-1]
    assert counts[0][0] == counts[-1][0]
