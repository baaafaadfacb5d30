"""The values that `self.log` keeps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.trainer.connectors.logger_connector import logger_connector, result

from airflow_provider_rayxla.upstream.lightning import loops, trainers
from airflow_provider_rayxla.upstream.patching import around, replaced


def read_bar_values_late(trainer: Trainer, undo: ExitStack) -> None:
    """Read a value with `prog_bar=True` only when a bar asks for it. Lightning waits for the device in every step."""
    connector: Any = logger_connector._LoggerConnector
    read, stock = result.convert_tensors_to_scalars, connector.progress_bar_metrics.fget

    def when_asked(self: Any) -> Any:
        values = stock(self)
        values.update(read(values))
        return values

    undo.enter_context(replaced(result, "convert_tensors_to_scalars", lambda value: value))
    undo.enter_context(replaced(connector, "progress_bar_metrics", property(when_asked)))
    kept = trainer._logger_connector
    undo.callback(lambda: kept._progress_bar_metrics.update(read(kept._progress_bar_metrics)))


def moved_once() -> AbstractContextManager[None]:
    """Within the block, what is logged under a name is moved to its device only when that changes.

    Lightning moves it in every `self.log`. For a metric that keeps all rows, that takes longer with each batch.
    """
    stock = result._ResultMetric.to

    def to(item: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(item).get("rayxla_moved") != (place := repr((args, kwargs))):
            stock(item, *args, **kwargs)
            vars(item)["rayxla_moved"] = place
        return item

    return replaced(result._ResultMetric, "to", to)


def read_bar_values_together(undo: ExitStack) -> None:
    """Give a bar only the numbers that all ranks have read after the last step.

    The bar runs on rank 0. If it computed or read a value, that host of a mesh would launch a program alone.
    """
    already_read = property(lambda connector: connector._progress_bar_metrics)
    undo.enter_context(replaced(logger_connector._LoggerConnector, "progress_bar_metrics", already_read))


def filter_monitored_values(trainer: Trainer, change: Callable[[Any], Any], undo: ExitStack) -> None:
    """Pass each logged value through `change` before a scheduler or one of Lightning's callbacks decides by it."""

    def candidates(monitor: str, original: Any, trainer: Trainer) -> Any:
        values = original(trainer)
        return {**values, monitor: change(values[monitor])} if monitor in values else values

    loops.add_hook(loops.install(trainer).hooks.monitored_value_filters, change, undo)
    # The user makes these callbacks, so they cannot be subclasses of ours.
    for stopping in trainers.callbacks_of(trainer, EarlyStopping):
        around(undo, stopping, "_evaluate_stopping_criteria", lambda original, value: original(change(value)))
    for saving in trainers.callbacks_of(trainer, ModelCheckpoint):
        if saving.monitor:
            around(undo, saving, "_monitor_candidates", partial(candidates, saving.monitor))


def _running_totals(trainer: Trainer) -> dict[str, Any]:
    return {
        key: item for key, item in trainer.fit_loop.epoch_loop._results.items() if item.is_tensor and item.meta.on_epoch
    }


def save_running_totals(trainer: Trainer) -> dict[str, Any]:
    """What `self.log(..., on_epoch=True)` has summed in this epoch. Schedulers and early stopping may depend on it."""
    return {
        key: (item.value.item(), int(getattr(item, "cumulated_batch_size", 0)))
        for key, item in _running_totals(trainer).items()
    }


def add_running_totals(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Add saved totals to those that exist by now, and take them out of `saved`."""
    for key, item in _running_totals(trainer).items():
        if key in saved:
            value, rows = saved.pop(key)
            extreme = item.meta.is_max_reduction or item.meta.is_min_reduction
            item.value = (
                item.meta.reduce_fx(item.value, torch.full_like(item.value, value)) if extreme else item.value + value
            )
            if item.meta.is_mean_reduction:
                item.cumulated_batch_size = item.cumulated_batch_size + rows


def unsynced_reductions(trainer: Trainer) -> dict[str, Callable[[Any], Any]]:
    """`sum`, `max` or `min`, for each value that training steps reduce that way over one rank's batches of an epoch."""
    results, found = trainer.fit_loop.epoch_loop._results, dict[str, Callable[[Any], Any]]()
    for item in _running_totals(trainer).values():
        meta = item.meta
        if meta.fx == "training_step" and not meta.sync.should and not meta.is_mean_reduction:
            reduce = max if meta.is_max_reduction else min if meta.is_min_reduction else sum
            found |= dict.fromkeys(results._forked_name(item, on_step=False), reduce)
    return found


def logged_objects(trainer: Trainer) -> dict[str, Any]:
    """The torchmetrics objects that were given to `self.log`, under each name that their values get."""
    training, found = trainer.fit_loop.epoch_loop, dict[str, Any]()
    for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
        for item in loop._results.values():
            if not item.is_tensor:
                found |= dict.fromkeys(loop._results._forked_name(item, on_step=False), item.value)
    return found
