"""Decisions that a rank would take on its own loss or clock. Taken alone, they make the replicas differ."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.upstream.lightning import logged_values, loops

_SHARED_ALREADY = ("builtins", "abc", "typing", "torch", "lightning", __name__.partition(".")[0])


def mean_of(values: list[float]) -> float:
    """Values that agree already come back with no rounding."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


def shared(value: Any) -> Any:
    """A number's mean over the ranks, which for a loss is that of the global batch."""
    if value is None:
        return None
    mean = mean_of(control.gather("sharing a monitored value", float(value)))
    if not isinstance(value, Tensor):
        return mean
    return torch.tensor(mean, dtype=value.dtype if value.is_floating_point() else None).to(value.device)


def _may_stop_alone(trainer: Any) -> bool:
    """Whether the source of the model or of a callback speaks of `should_stop`. Lightning's own stop all ranks."""
    kinds = {kind for owner in (trainer.lightning_module, *trainer.callbacks) for kind in type(owner).__mro__}
    own = {kind.__module__ for kind in kinds if kind.__module__.partition(".")[0] not in _SHARED_ALREADY}
    try:
        return LambdaCallback in kinds or any("should_stop" in inspect.getsource(sys.modules[name]) for name in own)
    except (KeyError, OSError, TypeError):
        return True


def share(trainer: Trainer, undo: ExitStack) -> None:
    """For one `fit` on several workers."""

    def stop_together() -> None:
        trainer.should_stop = any(control.gather("deciding whether to go on", bool(trainer.should_stop)))

    def step(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
        own_step(scheduler, shared(metrics), *args, **kwargs)

    # On the class: with manual optimization the user makes and steps the scheduler.
    own_step = ReduceLROnPlateau.step
    undo.enter_context(mock.patch.object(ReduceLROnPlateau, "step", step))
    logged_values.filter_monitored_values(trainer, shared, undo)
    # An exchange in every step is paid only where it may be needed.
    often = any(control.gather("looking at the callbacks", _may_stop_alone(trainer)))
    by_clock = partial(control.broadcast, "timing a validation")
    loops.before_loops_decide(trainer, stop_together, by_clock, undo, each_batch=often)


def with_shared_loss(optimizer: Any, closure: Callable[[], Any], mean: Callable[[Tensor], Tensor]) -> Callable[[], Any]:
    """A line search acts on what the closure returns. Of PyTorch's own optimizers, only LBFGS looks at that."""
    if type(optimizer).step.__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS):
        return closure

    def evaluate() -> Any:
        loss = closure()
        return mean(loss.detach()) if isinstance(loss, Tensor) else shared(loss) if isinstance(loss, float) else loss

    return evaluate
