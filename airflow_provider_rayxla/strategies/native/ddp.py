"""`strategy="ddp"` on the `cpu` and `gpu` devices, and the Trainer's keywords for either strategy."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.strategies import gradient_averaging
from airflow_provider_rayxla.strategies.environment import WorkerEnvironment
from airflow_provider_rayxla.strategies.native.base import NativeStrategy


class _DDP(NativeStrategy):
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
            for parameter in gradient_averaging.used_anywhere(late, "thawed layers"):
                assert parameter.grad is not None
                torch.distributed.all_reduce(parameter.grad, group=process.device_group())
                parameter.grad /= self.world_size
        loss: torch.Tensor = precision.post_backward(closure_loss, module)
        self.post_backward(loss)
        return loss


def trainer_options(strategy: str) -> dict[str, Any]:
    """The Trainer keywords that choose the strategy on this worker's device."""
    make: type[NativeStrategy] = _DDP
    if strategy == "fsdp":
        from airflow_provider_rayxla.strategies.native.fsdp import FSDP  # slow to import

        make = FSDP
    return {
        "strategy": make(find_unused_parameters=True),
        "accelerator": torch.device(process.torch_device()).type,
        "devices": "auto",
        "plugins": [WorkerEnvironment()],
    }
