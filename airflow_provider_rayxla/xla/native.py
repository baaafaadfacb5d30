"""The `cpu` and `gpu` devices: Ray's own Lightning strategies, with the same safeguards as the XLA ones."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray.train.torch
import torch
from lightning.pytorch import Trainer
from ray.train.lightning import RayDDPStrategy, RayFSDPStrategy
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.xla import (
    control,
    decisions,
    host_gradients,
    internals,
    loaders,
    process,
    sync_batch_norm,
    values,
)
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
    world_size: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._undo = ExitStack()

    def setup(self, trainer: Trainer) -> None:
        # Made here, where all ranks pass together, because making a group is a collective itself.
        control.group()
        internals.skip_sigterm_broadcast(trainer)
        super().setup(trainer)  # type: ignore[misc]
        values.route_metrics(self.lightning_module)
        if trainer.state.fn == "fit":
            with torch.random.fork_rng(devices=[]):
                _prove(self.root_device)
            if self.world_size > 1:
                decisions.share(trainer, self._undo)

    def teardown(self) -> None:
        self._undo.close()
        super().teardown()  # type: ignore[misc]

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        if self.world_size > 1:
            closure = decisions.with_shared_loss(optimizer, closure, lambda loss: self.reduce(loss.clone()))
        return super().optimizer_step(optimizer, closure, model, **kwargs)  # type: ignore[misc]

    def process_dataloader(self, dataloader: object) -> object:
        several = process.current().world_size > 1
        return loaders.in_step(dataloader) if several and self.lightning_module.trainer.training else dataloader

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            # Lightning rounds the mean of integers, and divides logged sums by such a mean of row counts.
            tensor = tensor.float()
        return super().reduce(tensor, group, reduce_op)  # type: ignore[misc]


class _DDP(_Safeguards, RayDDPStrategy):
    _syncs_norms = False

    def setup(self, trainer: Trainer) -> None:
        if self.root_device.type == "cpu":
            self._syncs_norms = internals.take_batch_norm_sync(self) or self._syncs_norms
        super().setup(trainer)
        self._averaged_by_ddp = {
            parameter for parameter in self.lightning_module.parameters() if parameter.requires_grad
        }
        internals.recompute_without_reentering(self._undo)
        if self._syncs_norms and self.world_size > 1 and trainer.state.fn == "fit":
            sync_batch_norm.synchronize(self._undo)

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


class _FSDP(_Safeguards, RayFSDPStrategy):
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        # Lightning refuses clipping by norm under FSDP. The wrapped model knows the norm over all shards.
        model: Any = self.model
        plugin: Any = self.precision_plugin
        plugin.clip_grad_by_norm = lambda optimizer, most: model.clip_grad_norm_(most)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's own would pass `checkpoint_io` by, and unpickle whatever the file holds."""
        return dict(self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=True))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        model: Any = self.model
        with _whole_state(model):
            model.load_state_dict(checkpoint["state_dict"], strict=strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        model: Any = self.model
        states = checkpoint["optimizer_states"]
        if len(states) != len(self.optimizers):
            raise ConfigurationError(
                f"The checkpoint has {len(states)} optimizers and the model {len(self.optimizers)}, "
                "so it cannot be resumed. Pass it as warm_start."
            )
        with _whole_state(model):
            for optimizer, state in zip(self.optimizers, states, strict=True):
                # Saved without FSDP, parameters go by number.
                if any(isinstance(key, int) for group in state["param_groups"] for key in group["params"]):
                    state = FullyShardedDataParallel.rekey_optim_state_dict(
                        state, fsdp.OptimStateKeyType.PARAM_NAME, model
                    )
                optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state))


def _whole_state(model: torch.nn.Module) -> Any:
    return FullyShardedDataParallel.state_dict_type(
        model,
        fsdp.StateDictType.FULL_STATE_DICT,
        fsdp.FullStateDictConfig(offload_to_cpu=True),
        fsdp.FullOptimStateDictConfig(offload_to_cpu=True),
    )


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
