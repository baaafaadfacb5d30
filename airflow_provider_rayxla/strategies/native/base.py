"""What DDP and FSDP share on `cpu` and `gpu`: Lightning's DDP, with the XLA strategies' safeguards."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from airflow_provider_rayxla.distributed import control, metrics, process, solo
from airflow_provider_rayxla.strategies import decisions, loaders, sync_batch_norm
from airflow_provider_rayxla.strategies.gradient_averaging import check_sum
from airflow_provider_rayxla.strategies.host_exchanges import HostExchanges
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import loops, trainers


def _check_all_reduce(device: torch.device) -> None:
    """Send a known gradient per rank through DDP, and check the sum."""
    place = process.current()
    layer = torch.nn.Linear(1, 1, bias=False).to(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(layer, process_group=process.device_group())
    wrapped(torch.full((1, 1), place.rank + 1.0, device=device)).sum().backward()
    assert layer.weight.grad is not None
    check_sum(place, [layer.weight.grad.item()])


def _group_for(tensor: Any, group: Any) -> Any:
    """NCCL refuses a tensor on the host, so that goes over gloo."""
    is_default = group is None or group is torch.distributed.group.WORLD
    on_host = isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu"
    return control.group() if is_default and on_host and not solo.is_alone() else group


class NativeStrategy(HostExchanges, DDPStrategy):
    lightning_module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, process_group=process.device_group(), **kwargs)
        self._undo = ExitStack()
        self._syncs_norms = False

    @property
    def root_device(self) -> torch.device:
        return torch.device(process.torch_device())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _place_model(self, trainer: Trainer) -> None:
        super().setup(trainer)

    def setup(self, trainer: Trainer) -> None:
        # Making the gloo group is a collective itself, so it is done here, where all ranks are in step.
        control.group()
        loops.install(trainer)
        if self.root_device.type == "cpu":
            self._syncs_norms = trainers.take_batch_norm_sync(self) or self._syncs_norms
        self._place_model(trainer)
        metrics.install()
        pytorch.recompute_without_reentering(self._undo)
        if trainer.state.fn == "fit":
            with torch.random.fork_rng(devices=[]):
                _check_all_reduce(self.root_device)
            if self.world_size > 1:
                decisions.share(trainer, self._undo)
            if self.world_size > 1 and self._syncs_norms:
                sync_batch_norm.synchronize(self._undo)

    def teardown(self) -> None:
        self._undo.close()
        super().teardown()

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        if self.world_size > 1:
            closure = decisions.with_shared_loss(optimizer, closure, lambda loss: self.reduce(loss.clone()))
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def process_dataloader(self, dataloader: object) -> object:
        return loaders.for_this_rank(dataloader, training=self.lightning_module.trainer.training)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            # Lightning rounds the mean of integers, and divides logged sums by such a mean of row counts.
            tensor = tensor.float()
        return super().reduce(tensor, _group_for(tensor, group), reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        return super().all_gather(tensor, _group_for(tensor, group), sync_grads)
