"""Every use of a private API of Lightning or PyTorch by the strategies.

`tests/xla/test_internals.py` fails when one changes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.trainer.connectors.logger_connector import logger_connector, result
from torch.utils import checkpoint


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Before each batch Lightning broadcasts a flag on the device and reads it: one device sync per step.

    The flag can never be set here, because Ray Train runs the loop off the main thread, where signals do not arrive.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def read_bar_values_late(trainer: Any, undo: ExitStack) -> None:
    """Lightning reads a value with `prog_bar=True` from the device in every step, even if no bar ever shows it."""
    connector: Any = logger_connector._LoggerConnector
    read, stock = result.convert_tensors_to_scalars, connector.progress_bar_metrics.fget

    def when_asked(self: Any) -> Any:
        values = stock(self)
        values.update(read(values))
        return values

    undo.enter_context(mock.patch.object(result, "convert_tensors_to_scalars", lambda value: value))
    undo.enter_context(mock.patch.object(connector, "progress_bar_metrics", property(when_asked)))
    kept = trainer._logger_connector
    undo.callback(lambda: kept._progress_bar_metrics.update(read(kept._progress_bar_metrics)))


def take_batch_norm_sync(strategy: Any) -> bool:
    """Whether `sync_batchnorm` is on. Lightning's way to do it, which needs CUDA, is then switched off."""
    wanted, strategy._layer_sync = strategy._layer_sync is not None, None
    return wanted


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

    _around(undo, import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group"), "foreach_reduce", preceded)


def around_fetching(trainer: Any, before: Callable[[], object], after: Callable[[], object], undo: ExitStack) -> None:
    """Around the making of each training batch."""
    loop = trainer.fit_loop.epoch_loop
    _around(undo, loop, "_on_before_fetch", lambda original: (original(), before()))
    _around(undo, loop, "_on_after_fetch", lambda original: (original(), after()))


def batches_taken(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def evaluate_without_inference_mode(trainer: Any) -> None:
    """Weights that FSDP first gathered under it could never be trained. Lightning knows that only of its own FSDP."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def abandon_on_error(trainer: Any, undo: ExitStack) -> None:
    """Where saving or tearing down needs all workers, one that has failed would wait for the others for ever."""

    def unless_failed(original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if trainer.interrupted else original(*args, **kwargs)

    for name in ("save_checkpoint", "_teardown"):
        _around(undo, trainer, name, unless_failed)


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


def _around(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    undo.enter_context(mock.patch.object(owner, name, partial(wrapper, getattr(owner, name))))


def filter_monitored_values(trainer: Any, change: Callable[[Any], Any], undo: ExitStack) -> None:
    """Pass each logged value through `change` before a scheduler or one of Lightning's callbacks decides by it."""

    def candidates(monitor: str, original: Any, trainer: Any) -> Any:
        values = original(trainer)
        return {**values, monitor: change(values[monitor])} if monitor in values else values

    _around(undo, trainer.fit_loop.epoch_loop, "_get_monitor_value", lambda original, key: change(original(key)))
    for callback in trainer.callbacks:
        if isinstance(callback, EarlyStopping):
            _around(undo, callback, "_evaluate_stopping_criteria", lambda original, value: original(change(value)))
        elif isinstance(callback, ModelCheckpoint) and callback.monitor:
            _around(undo, callback, "_monitor_candidates", partial(candidates, callback.monitor))


def before_loops_decide(
    trainer: Any, action: Callable[[], None], by_clock: Callable[[bool], bool], undo: ExitStack, *, each_batch: bool
) -> None:
    """Run `action` between the hooks and each look at `should_stop`. `by_clock` gets a timed validation's verdict."""

    def should_validate(original: Any, *args: Any) -> bool:
        if each_batch:
            action()
        return bool(original(*args) if trainer._val_check_time_interval is None else by_clock(original(*args)))

    def followed(original: Any) -> Any:
        result = original()
        action()
        return result

    _around(undo, trainer.fit_loop.epoch_loop, "_should_check_val_fx", should_validate)
    _around(undo, trainer.fit_loop.epoch_loop.val_loop, "run", followed)
    _around(undo, trainer.fit_loop, "on_advance_end", followed)
