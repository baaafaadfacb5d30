"""The private parts of a Trainer, its callbacks and its loggers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities import parsing

from airflow_provider_rayxla.upstream.patching import around

C = TypeVar("C")


def take_batch_norm_sync(strategy: Any) -> bool:
    """Whether `sync_batchnorm` is on. Lightning's way to do it, which needs CUDA, is then switched off."""
    wanted, strategy._layer_sync = strategy._layer_sync is not None, None
    return wanted


def abandon_on_error(trainer: Any, undo: ExitStack) -> None:
    """Where saving or tearing down needs all workers, one that has failed would wait for the others for ever."""

    def unless_failed(original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if trainer.interrupted else original(*args, **kwargs)

    for name in ("save_checkpoint", "_teardown"):
        around(undo, trainer, name, unless_failed)


def around_prepare_data(trainer: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    prepare = trainer._data_connector.prepare_data

    def within() -> None:
        with context():
            prepare()

    trainer._data_connector.prepare_data = within


def open_writer(logger: Any) -> Any:
    """A TensorBoard logger's writer, if it has one. Asking for `experiment` would make one."""
    return logger._experiment


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is a `Tuner`'s, which ends before the first epoch."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def callbacks_of(trainer: Any, *kinds: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def found_batch_sizes(trainer: Any) -> dict[str, int]:
    names = (finder._batch_arg_name for finder in callbacks_of(trainer, BatchSizeFinder))
    return {name: int(parsing.lightning_getattr(trainer.lightning_module, name) or 0) for name in names}


def set_batch_sizes(trainer: Any, sizes: dict[str, int]) -> None:
    for name, size in sizes.items() if callbacks_of(trainer, BatchSizeFinder) else ():
        parsing.lightning_setattr(trainer.lightning_module, name, size)


def continue_averaging(swa: Any, trainer: Any, *, mid_epoch: bool) -> None:
    """SWA sets itself up at an epoch's start, which a run resumed in mid-epoch or at its very end does not pass."""
    swa._accumulate_grad_batches = trainer.accumulate_grad_batches
    if mid_epoch and swa._scheduler_state is not None:
        swa.on_train_epoch_start(trainer, trainer.lightning_module)


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """What `save_checkpoint` would write. That method has no way to hand the dict to another thread."""
    return dict(trainer._checkpoint_connector.dump_checkpoint(False))
