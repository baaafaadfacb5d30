"""The `cpu` and `gpu` devices: PyTorch's own DDP and FSDP, with the same safeguards as the XLA strategies."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

import ray.train.torch
import torch
from lightning.pytorch import Trainer
from ray.train.lightning import RayDDPStrategy

from airflow_provider_rayxla.distributed import control, process, values
from airflow_provider_rayxla.strategies import decisions, host_gradients, loaders, sync_batch_norm
from airflow_provider_rayxla.strategies.gradient_check import check_sum
from airflow_provider_rayxla.strategies.plugins import WorkerEnvironment
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import loops, trainers


def _prove(device: torch.device) -> None:
    place = process.current()
    layer = torch.nn.Linear(1, 1, bias=False).to(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    wrapped(torch.full((1, 1), place.rank + 1.0, device=device)).sum().backward()
    assert layer.weight.grad is not None
    check_sum(place, [layer.weight.grad.item()])


class Safeguarded(RayDDPStrategy):
    lightning_module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._undo = ExitStack()
        self._syncs_norms = False

    def _place_model(self, trainer: Trainer) -> None:
        super().setup(trainer)

    def setup(self, trainer: Trainer) -> None:
        # Made here, where all ranks pass together, because making a group is a collective itself.
        control.group()
        loops.skip_sigterm_broadcast(trainer)
        if self.root_device.type == "cpu":
            self._syncs_norms = trainers.take_batch_norm_sync(self) or self._syncs_norms
        self._place_model(trainer)
        values.route_metrics(self.lightning_module)
        pytorch.recompute_without_reentering(self._undo)
        if trainer.state.fn == "fit":
            with torch.random.fork_rng(devices=[]):
                _prove(self.root_device)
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
        several = process.current().world_size > 1
        return loaders.in_step(dataloader) if several and self.lightning_module.trainer.training else dataloader

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            # Lightning rounds the mean of integers, and divides logged sums by such a mean of row counts.
            tensor = tensor.float()
        return super().reduce(tensor, group, reduce_op)


class _DDP(Safeguarded):
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._averaged_by_ddp = {
            parameter for parameter in self.lightning_module.parameters() if parameter.requires_grad
        }

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As Lightning's, but also averages what was frozen or did not exist at the start, which DDP never does."""
        module, precision = self.lightning_module, self.precision_plugin
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        late = [one for one in module.parameters() if one.requires_grad and one not in self._averaged_by_ddp]
        accumulating = not getattr(self.model, "require_backward_grad_sync", True)
        if late and self.world_size > 1 and not accumulating:
            for parameter in host_gradients.used_anywhere(late, "thawed layers"):
                assert parameter.grad is not None
                torch.distributed.all_reduce(parameter.grad)
                parameter.grad /= self.world_size
        loss: torch.Tensor = precision.post_backward(closure_loss, module)
        self.post_backward(loss)
        return loss


def trainer_options(strategy: str) -> dict[str, Any]:
    """The Trainer keywords that choose Ray's strategy on this worker's device."""
    make = import_module(f"{__package__}.fsdp").FSDP if strategy == "fsdp" else _DDP
    return {
        "strategy": make(find_unused_parameters=True),
        "accelerator": ray.train.torch.get_device().type,
        "devices": "auto",
        "plugins": [WorkerEnvironment()],
    }
