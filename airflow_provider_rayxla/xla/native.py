"""The `cpu` and `gpu` devices: Ray's own Lightning strategies, with the same safeguards as the XLA ones."""

from functools import partial
from typing import Any

import ray.train.torch
import torch
from lightning.pytorch import Trainer
from ray.train.lightning import RayDDPStrategy, RayFSDPStrategy
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from airflow_provider_rayxla.xla import control, internals, loaders, process, values
from airflow_provider_rayxla.xla.gradient_check import check_sum
from airflow_provider_rayxla.xla.plugins import WorkerEnvironment


def _prove(device: torch.device) -> None:
    place = process.current()
    layer = torch.nn.Linear(1, 1, bias=False).to(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    wrapped(torch.full((1, 1), place.rank + 1.0, device=device)).sum().backward()
    assert layer.weight.grad is not None
    check_sum(place, [layer.weight.grad.item()])


class _Safeguards:
    lightning_module: Any
    root_device: Any

    def setup(self, trainer: Trainer) -> None:
        # Made here, where all ranks pass together, because making a group is a collective itself.
        control.group()
        internals.skip_sigterm_broadcast(trainer)
        super().setup(trainer)  # type: ignore[misc]
        values.route_metrics(self.lightning_module)
        if trainer.state.fn == "fit":
            with torch.random.fork_rng(devices=[]):
                _prove(self.root_device)

    def process_dataloader(self, dataloader: object) -> object:
        several = process.current().world_size > 1
        return loaders.in_step(dataloader) if several and self.lightning_module.trainer.training else dataloader

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            # Lightning rounds the mean of integers, and divides logged sums by such a mean of row counts.
            tensor = tensor.float()
        return super().reduce(tensor, group, reduce_op)  # type: ignore[misc]


class _DDP(_Safeguards, RayDDPStrategy):
    pass


class _FSDP(_Safeguards, RayFSDPStrategy):
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Lightning refuses clipping by norm under FSDP. The wrapped model knows the norm over all shards.
        model: Any = self.model
        plugin: Any = self.precision_plugin
        plugin.clip_grad_by_norm = lambda optimizer, most: model.clip_grad_norm_(most)


def trainer_options(strategy: str) -> dict[str, Any]:
    """The Trainer keywords that choose Ray's strategy on this worker's device."""
    # Without a policy the model would be one unit, gathered whole for every step.
    make: Any = partial(_FSDP, auto_wrap_policy=size_based_auto_wrap_policy) if strategy == "fsdp" else _DDP
    return {
        "strategy": make() if strategy == "fsdp" else make(find_unused_parameters=True),
        "accelerator": ray.train.torch.get_device().type,
        "devices": "auto",
        "plugins": [WorkerEnvironment()],
    }
