"""What a GPU needs of the native strategies. Without one, it runs on a group that refuses host tensors as NCCL does."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from tests.strategies import modules
from tests.support.ranks import ON_GPU, RankError

LIKE_NCCL = ["nccl-like-2-workers", "nccl-like-fsdp-2-workers"]


def fit(strategy, model):
    from airflow_provider_rayxla.cluster.trainer import builders

    trainer = builders.build_trainer({"max_epochs": 1, "enable_model_summary": False}, strategy, [])
    trainer.fit(model, modules.Data())
    return trainer


def test_the_stand_in_refuses_a_host_tensor(groups):
    with pytest.raises(RankError, match="No backend type associated with device type cpu"):
        groups("nccl-like-2-workers")[1].run(lambda: dist.all_reduce(torch.ones(1)))


class LogsOnTheHost(modules.Measured):
    def on_validation_epoch_end(self):
        self.log("computed", self.auc.compute().cpu(), sync_dist=True)

    def on_train_epoch_end(self):
        rank, strategy = torch.tensor(float(self.global_rank)), self.trainer.strategy
        self.log("mean_rank", rank, sync_dist=True)
        self.log("ranks", strategy.all_gather(rank + 1).sum() + strategy.broadcast(rank))


def logged(strategy):
    return {name: value.item() for name, value in fit(strategy, LogsOnTheHost()).callback_metrics.items()}


@pytest.mark.parametrize("shape", [*LIKE_NCCL, *ON_GPU])
def test_host_tensors_can_be_logged_and_exchanged(groups, shape):
    strategy, ranks = groups(shape)

    for metrics in ranks.run(logged, strategy):
        assert metrics["computed"] == metrics["auc"]
        assert (metrics["mean_rank"], metrics["ranks"]) == ((ranks.world - 1) / 2, sum(range(ranks.world + 1)))


def save_after_fit(strategy, path):
    model = modules.Plain()
    with mock.patch.object(type(model), "cpu", autospec=True, side_effect=type(model).cpu) as to_host:
        fit(strategy, model).save_checkpoint(path)
    return to_host.call_count


@pytest.mark.parametrize("shape", [LIKE_NCCL[1], *(one for one in ON_GPU if "fsdp" in one.values[0])])
def test_fsdp_leaves_its_shards_on_the_device_for_a_checkpoint_after_fit(groups, shape, tmp_path):
    strategy, ranks = groups(shape)

    assert set(ranks.run(save_after_fit, strategy, tmp_path / "model.ckpt")) == {0}

    modules.Plain().load_state_dict(torch.load(tmp_path / "model.ckpt")["state_dict"])


class Sampled(modules.Plain):
    """Writes down the last seed that its device's generator got before each step."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(*modules.rows()), 16, sampler=WeightedRandomSampler(torch.ones(64), 64))

    def setup(self, stage):
        self.seeding = mock.patch.object(torch.cuda, "manual_seed_all", wraps=torch.cuda.manual_seed_all)
        self.seeds = self.seeding.start()

    def on_train_epoch_end(self):
        self.seeding.stop()
        seeds = self.trainer.strategy.all_gather(torch.tensor(self.seeds.call_args.args[0]))
        self.log("seeds", float(len(seeds.unique())))


@pytest.mark.parametrize("shape", [LIKE_NCCL[0], pytest.param("gpu-2-workers", marks=pytest.mark.gpu)])
def test_a_custom_sampler_leaves_each_gpu_a_seed_of_its_own(trainings, shape):
    train = trainings(shape, datamodule=None, trainer_kwargs={"max_epochs": 1})

    assert train(f"{__name__}:Sampled")["metrics"]["seeds"] == 2
