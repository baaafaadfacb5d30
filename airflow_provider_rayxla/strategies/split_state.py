"""Loading a checkpoint's weights and optimizer state into a model that is split, one tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from airflow_provider_rayxla.distributed import shards
from airflow_provider_rayxla.protocol.errors import ConfigurationError


def load_weights(module: nn.Module, weights: Any, *, strict: bool | None) -> None:
    own, fitted = module.state_dict(), copy(weights)
    for name, value in weights.items():
        target = own.get(name)
        if isinstance(target, Tensor) and isinstance(value, Tensor):
            if (target.device.type == "xla" or shards.is_split(target)) and target.shape == value.shape:
                fitted[name] = shards.like(target, value)
        elif name in own:
            fitted[name] = apply_to_collection(value, Tensor, lambda tensor: tensor[...].clone())
    module.load_state_dict(fitted, strict=bool(strict))


def load_optimizers(
    optimizers: Sequence[Optimizer], states: Sequence[Mapping[str, Any]], like: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """`like(parameter, value)` lays out a tensor of that parameter's state."""
    if len(states) != len(optimizers):
        raise ConfigurationError(
            f"The checkpoint has {len(states)} optimizers and the model {len(optimizers)}, "
            "so it cannot be resumed. Pass it as warm_start."
        )
    for optimizer, saved in zip(optimizers, states, strict=True):
        keys = (key for group in saved["param_groups"] for key in group["params"])
        # Where the numbers differ, the optimizer says so itself.
        parameters = dict(zip(keys, (one for group in optimizer.param_groups for one in group["params"]), strict=False))
        state = {
            key: apply_to_collection(values, Tensor, lambda value, owner: like(owner, value), parameters[key])
            if key in parameters
            else values
            for key, values in saved["state"].items()
        }
        rest = {key: value for key, value in saved.items() if key != "state"}
        optimizer.load_state_dict({**apply_to_collection(rest, Tensor, lambda t: t[...].clone()), "state": state})
