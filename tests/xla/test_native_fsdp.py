"""The `gpu` device's FSDP strategy, around torch's real FSDP on one CPU process."""

from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from airflow_provider_rayxla.cluster.train.starting_point import SafeCheckpointIO
from airflow_provider_rayxla.xla import native

pytestmark = pytest.mark.filterwarnings("ignore:.*(FSDP|NO_SHARD)")


class Marking:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def alone():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def build(seed, sharded):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    if sharded:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def step(model, optimizer):
    optimizer.zero_grad()
    loss = model(torch.ones(1, 2)).square().sum()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("sharded", [False, True])
def test_resuming_runs_nothing_from_the_file_and_continues_as_the_original_does(alone, tmp_path, sharded):
    model, optimizer = build(0, sharded)
    step(model, optimizer)
    moments = FullyShardedDataParallel.optim_state_dict(model, optimizer) if sharded else optimizer.state_dict()
    saved = {"state_dict": model.state_dict(), "optimizer_states": [moments], "global_step": 1}
    torch.save({**saved, "hyper_parameters": Marking(tmp_path / "marker")}, tmp_path / "model.ckpt")
    strategy = native._FSDP(checkpoint_io=SafeCheckpointIO("m.ckpt"))
    strategy.model, resumed = build(1, sharded=True)
    strategy.optimizers = [resumed]

    content = strategy.load_checkpoint(tmp_path / "model.ckpt")
    strategy.load_model_state_dict(content)
    assert strategy.lightning_restore_optimizer
    strategy.load_optimizer_state_dict(content)

    assert not (tmp_path / "marker").exists()
    assert [step(strategy.model, resumed) for _ in range(3)] == pytest.approx(
        [step(model, optimizer) for _ in range(3)]
    )
