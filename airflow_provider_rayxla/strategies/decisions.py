"""Making the ranks decide together when to stop, when to validate and when to lower the learning rate.

A rank that decided by its own loss or clock would make its replica differ from the others.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import logged_values, loops


def mean_of(values: list[float]) -> float:
    """The mean. If all values are equal it is exactly that value, with no rounding error."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


def shared(value: Any) -> Any:
    """A number's mean over the ranks, which for a loss is that of the global batch."""
    if value is None:
        return None
    mean = mean_of(control.gather("sharing a monitored value", float(value)))
    if not isinstance(value, Tensor):
        return mean
    return torch.tensor(mean, dtype=value.dtype if value.is_floating_point() else None).to(value.device)


def share(trainer: Trainer, undo: ExitStack) -> None:
    """Make all ranks of one `fit` take the same decisions, until `undo` is closed."""

    def stop_together(when: str) -> None:
        # Any code may set the flag on one rank alone, so it is exchanged after every batch. That is one small
        # all-gather between the hosts, and does not wait for the device.
        trainer.should_stop = any(control.gather(f"deciding whether to stop {when}", bool(trainer.should_stop)))

    def by_rank_zero(is_due: bool) -> bool:
        return control.broadcast("timing a validation", is_due)

    hooks = loops.install(trainer).hooks
    loops.add_hook(hooks.before_stop_check, stop_together, undo)
    loops.add_hook(hooks.timed_validation_filters, by_rank_zero, undo)
    pytorch.filter_plateau_metrics(shared, undo)
    logged_values.filter_monitored_values(trainer, shared, undo)


def with_shared_loss(optimizer: Any, closure: Callable[[], Any], mean: Callable[[Tensor], Tensor]) -> Callable[[], Any]:
    """Make the closure return the mean loss, for a line search. Of PyTorch's own optimizers, only LBFGS reads it."""
    if type(optimizer).step.__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS):
        return closure

    def evaluate() -> Any:
        loss = closure()
        return mean(loss.detach()) if isinstance(loss, Tensor) else shared(loss) if isinstance(loss, float) else loss

    return evaluate
