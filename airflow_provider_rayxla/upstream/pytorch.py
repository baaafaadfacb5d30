"""Private names and patches of PyTorch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from airflow_provider_rayxla.upstream.patching import around, replaced

# PyTorch documents dispatch modes, but exports them and the helpers for nested arguments only from private modules.
__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]


def hooks_of(parameter: Tensor) -> dict[str, Any]:
    """A parameter's gradient hooks, by the name of the attribute that holds them."""
    hooks = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    return {name: registered for name, registered in hooks.items() if registered is not None}


def replace_content(parameter: Tensor, content: Tensor) -> None:
    """`parameter.data = content`, which PyTorch refuses between the CPU and XLA.

    `torch.utils.swap_tensors` will not do: it refuses a parameter that has other references, and swaps its attributes.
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


def on_new_parameter(action: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Within the block, `action` gets every parameter that is made.

    PyTorch has a hook for the registration of parameters, but a deep copy of a layer does not call it.
    """
    make = nn.Parameter.__new__

    def noted(*args: Any, **kwargs: Any) -> Tensor:
        parameter: Tensor = make(*args, **kwargs)
        action(parameter)
        return parameter

    return replaced(nn.Parameter, "__new__", noted)


def initializer_of(layer: nn.Module) -> Callable[[], None] | None:
    """The method that sets a layer's initial weights. PyTorch's attention and transformer make it private."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def filter_plateau_metrics(change: Callable[[Any], Any], undo: ExitStack) -> None:
    """Pass the value that any `ReduceLROnPlateau` gets through `change`.

    The class is patched, because under manual optimization the user makes the scheduler and steps it.
    """
    original = ReduceLROnPlateau.step

    def step(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, change(metrics), *args, **kwargs)

    undo.enter_context(replaced(ReduceLROnPlateau, "step", step))


def replace_batch_norm(function: Callable[..., Tensor], undo: ExitStack) -> None:
    """Replace `F.batch_norm`, which every batch norm layer calls. The layers and their state dicts stay as they are."""
    undo.enter_context(replaced(nn.functional, "batch_norm", function))


def local_chunks(tensor: Any) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of this rank's pieces of a `DTensor`, as PyTorch's own checkpoints ask for them."""
    return [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in tensor.__create_chunk_list__()]


def before_reducing(action: Callable[[list[str]], None], undo: ExitStack) -> None:
    """`action` gets the names of the parameters whose gradients FSDP is about to average."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group  # slow to import, and needed only for FSDP

    def preceded(original: Any, parameters: list[Any], *args: Any) -> Any:
        action([parameter._param_fqn.removeprefix("model.") for parameter in parameters])
        return original(parameters, *args)

    around(undo, _fsdp_param_group, "foreach_reduce", preceded)


def restore_stock_gru() -> None:
    """torch-xla replaces `nn.GRU` by a class that refuses packed sequences and loses a bidirectional subclass."""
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
    # A checkpoint with use_reentrant=True has no frame, and passes its inputs through this function.
    checkpoint.detach_variable = lambda inputs: detach(change(inputs))


def recompute_without_reentering(undo: ExitStack) -> None:
    """Under DDP, a reentrant activation checkpoint marks a gradient as ready twice. Use the non-reentrant kind."""
    reentrant: Any = checkpoint.CheckpointFunction.apply

    def apply(function: Any, preserve: bool, *inputs: Any) -> Any:
        if not any(getattr(one, "requires_grad", False) for one in inputs):
            # Only here do the two kinds differ: the reentrant one gives no gradient at all. That must stay so.
            return reentrant(function, preserve, *inputs)
        return checkpoint.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=preserve)

    undo.enter_context(replaced(checkpoint.CheckpointFunction, "apply", apply))


def pruned_tensors(layer: nn.Module) -> list[str]:
    """The names of the layer's tensors that `torch.nn.utils.prune` has masked."""
    return [hook._tensor_name for hook in layer._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def xla_tensors_on_cpu() -> AbstractContextManager[None]:
    """Within the block, a tensor that was pickled on an XLA device is loaded on the CPU, even by pickle itself."""
    stock = torch._utils._get_restore_location

    def location(device: Any) -> Any:
        return "cpu" if str(device).startswith("xla") else stock(device)  # type: ignore[no-untyped-call]

    return replaced(torch._utils, "_get_restore_location", location)
