"""The `cpu` and `gpu` devices: Ray's own Lightning strategies, with the same safeguards as the XLA ones."""

from collections.abc import Mapping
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
