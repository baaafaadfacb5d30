"""The private attributes in which a module keeps its tensors, its hooks, its device and its Trainer."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from airflow_provider_rayxla.upstream.attributes import copied, small_copy

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_STRATEGIES = (
    *(f"airflow_provider_rayxla.{name}" for name in ("cluster", "strategies", "upstream")),
    "torch.distributed",
)
_STOCK = vars(nn.Module()).keys()
_CPU = torch.device("cpu")


def _is_of_a_strategy(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).startswith(_STRATEGIES)


def hooks_without_strategies(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold a module's hooks, as they would be without a strategy. Empty if it has added none."""
    return {
        name: OrderedDict((key, hook) for key, hook in hooks.items() if not _is_of_a_strategy(hook))
        for name in _HOOKS
        if any(map(_is_of_a_strategy, (hooks := getattr(module, name)).values()))
    }


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, the buffers and the tensors that are plain attributes, each under all its names."""
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for holder in (module._parameters, module._buffers, vars(module))
        for name, tensor in holder.items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    }


@contextmanager
def on_host(model: nn.Module, host_tensor: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within the block, the model is a plain one on the CPU, in evaluation mode. Afterwards it is as it was.

    `host_tensor` gives what stands in for each of its tensors. The model is changed in place, because a copy's bound
    methods and closures would still refer to the original, and FSDP refuses to be copied.
    """

    layers = {id(module) for module in model.modules()} | {id(trainer_of(model))}

    def of_tensor(value: Tensor) -> Tensor:
        if isinstance(value, nn.Parameter):
            return nn.Parameter(host_tensor(value), requires_grad=False)
        return small_copy(host_tensor(value))  # type: ignore[no-any-return]

    def stand_in(value: Any) -> Any:
        return copied(value, layers, of_tensor)

    before = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, own in before:
            changed = {name: stand_in(value) for name, value in own.items() if name not in _STOCK}
            for holder in ("_parameters", "_buffers"):
                changed[holder] = {name: stand_in(tensor) for name, tensor in own[holder].items()}
            changed["_modules"] = dict(own["_modules"])
            if "_device" in own:
                changed["_device"] = _CPU
            if isinstance(dtype := own.get("_dtype"), torch.dtype):
                changed["_dtype"] = host_tensor(torch.empty(0, dtype=dtype)).dtype
            vars(module).update(changed, **hooks_without_strategies(module), training=False)
        yield
    finally:
        for module, own in before:
            vars(module).clear()
            vars(module).update(own)


def trainer_of(model: nn.Module) -> Any:
    """A LightningModule's Trainer, or None. The public `trainer` raises if it has none."""
    return vars(model).get("_trainer")


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The model's own plain attributes and functions, and its children without weights, such as an activation."""
    own = {name: value for name, value in vars(model).items() if not name.startswith("_") and name not in _STOCK}
    plain = {
        name: value for name, value in own.items() if callable(value) or isinstance(value, str | int | float | None)
    }
    return plain | {name: one for name, one in model.named_children() if not one.state_dict()}
