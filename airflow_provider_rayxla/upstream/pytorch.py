"""Private names and patches of PyTorch."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.utils import checkpoint

from airflow_provider_rayxla.upstream.patching import around


def hooks_of(parameter: Any) -> dict[str, Any]:
    """By the attribute that holds them."""
    hooks = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {name: registered for name, registered in hooks.items() if registered is not None}


def replace_content(parameter: Any, content: torch.Tensor) -> None:
    """`parameter.data = content`, which PyTorch refuses between the CPU and XLA.

    `torch.utils.swap_tensors` refuses a parameter that anything else refers to, and swaps its attributes away.
    """
    hooks = hooks_of(parameter)
    torch._C._swap_tensor_impl(parameter, content.detach().requires_grad_(parameter.requires_grad))
    for name, registered in hooks.items():
        setattr(parameter, name, registered)


def written_by(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that one of PyTorch's operations changes."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operation._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def before_reducing(action: Callable[[list[str]], None], undo: ExitStack) -> None:
    """`action` gets the names of the parameters whose gradients FSDP is about to average."""

    def preceded(original: Any, parameters: list[Any], *args: Any) -> Any:
        action([parameter._param_fqn.removeprefix("model.") for parameter in parameters])
        return original(parameters, *args)

    around(undo, import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group"), "foreach_reduce", preceded)


def restore_stock_gru() -> None:
    """torch-xla puts its own class in `nn.GRU`, which refuses packed sequences and drops a bidirectional subclass."""
    torch.nn.GRU = getattr(torch.nn.GRU, "_orig", torch.nn.GRU)  # type: ignore[misc]


def replace_packing(pack: Callable[..., Any]) -> None:
    """`pack` gets the kernel behind `pack_padded_sequence`, and then that kernel's arguments."""
    kernels: Any = torch._VF
    kernels._pack_padded_sequence = partial(pack, kernels._pack_padded_sequence)


def register_device_module(name: str, module: ModuleType) -> None:
    torch._register_device_module(name, module)


def before_recomputing(change: Callable[[Any], Any]) -> None:
    """Pass the inputs of every activation checkpoint through `change` when its part is run again."""
    frame: Any = checkpoint._CheckpointFrame
    make, detach = frame.__init__, checkpoint.detach_variable

    def make_frame(self: Any, recompute: Callable[..., Any], *args: Any) -> None:
        make(self, lambda *inputs: recompute(*change(inputs)), *args)

    frame.__init__ = make_frame
    # With use_reentrant=True.
    checkpoint.detach_variable = lambda inputs: detach(change(inputs))


def recompute_without_reentering(undo: ExitStack) -> None:
    """Under DDP, a reentrant activation checkpoint reports a gradient twice. The other kind does the same job."""
    reentrant: Any = checkpoint.CheckpointFunction.apply

    def apply(function: Any, preserve: bool, *inputs: Any) -> Any:
        if not any(getattr(one, "requires_grad", False) for one in inputs):
            # The one difference: here the reentrant kind gives no gradient at all.
            return reentrant(function, preserve, *inputs)
        return checkpoint.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=preserve)

    undo.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", apply))


def pruned_tensors(layer: Any) -> list[str]:
    return [hook._tensor_name for hook in layer._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]
