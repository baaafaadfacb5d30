"""Private names and patches of a Trainer, and of its strategy, callbacks and loggers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from lightning.pytorch.utilities import parsing
from torch.optim import Optimizer

from airflow_provider_rayxla.upstream.patching import around, run_before

C = TypeVar("C")


def take_batch_norm_sync(strategy: ParallelStrategy) -> bool:
    """Whether `sync_batchnorm` is on. Lightning's way to do it, which needs CUDA, is then switched off."""
    wanted, strategy._layer_sync = strategy._layer_sync is not None, None
    return wanted


def apply_batch_norm_sync(strategy: ParallelStrategy, module: LightningModule) -> None:
    """Replace the model's batch norm layers by CUDA's synchronized ones, if `sync_batchnorm` is on."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def before_weights_are_used(
    strategy: Strategy, *, setup: Callable[[], None], load: Callable[[Any], None], start: Callable[[], None]
) -> None:
    """Call these before the strategy sets the model up, loads a state dict into it, or starts a stage.

    This is a patch because the strategy may be one that Lightning chose itself. `load` gets the state dict.
    """
    run_before(strategy, "setup", lambda *_, **__: setup())
    run_before(strategy, "load_model_state_dict", lambda checkpoint, *_, **__: load(checkpoint["state_dict"]))
    for stage in ("train", "validation", "test", "predict"):
        run_before(strategy, f"on_{stage}_start", start)


def after_toggling_optimizers(module: LightningModule, action: Callable[[], None], undo: ExitStack) -> None:
    """Toggling an optimizer freezes or unfreezes parameters in the middle of a step, and Lightning calls no hook."""

    def toggle(original: Callable[..., None], optimizer: Optimizer) -> None:
        original(optimizer)
        action()

    for name in ("toggle_optimizer", "untoggle_optimizer"):
        around(undo, module, name, toggle)


def replace_clipping_by_norm(plugin: Precision, clip: Callable[[Optimizer, float], None]) -> None:
    """Lightning clips in the precision plugin, whose class depends on the precision or is the user's own."""
    plugin.clip_grad_by_norm = clip  # type: ignore[method-assign,assignment]


def abandon_on_error(trainer: Trainer, undo: ExitStack) -> None:
    """After an error, skip saving and tearing down. They need all workers, so the failed one would wait for ever."""

    def unless_failed(original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if trainer.interrupted else original(*args, **kwargs)

    for name in ("save_checkpoint", "_teardown"):
        around(undo, trainer, name, unless_failed)


def around_prepare_data(trainer: Trainer, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run `prepare_data` of the model and of the DataModule within `context()`. No callback is called around it."""
    prepare = trainer._data_connector.prepare_data

    def within() -> None:
        with context():
            prepare()

    trainer._data_connector.prepare_data = within  # type: ignore[method-assign]


def open_writer(logger: TensorBoardLogger) -> Any:
    """A TensorBoard logger's writer, if it has one. Asking for `experiment` would make one."""
    return logger._experiment


def is_tuning(trainer: Trainer) -> bool:
    """Whether this `fit` is a `Tuner`'s, which ends before the first epoch."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks_of(trainer, Callback))


def callbacks_of(trainer: Trainer, *kinds: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]  # type: ignore[attr-defined]


def found_batch_sizes(trainer: Trainer) -> dict[str, int]:
    names = (finder._batch_arg_name for finder in callbacks_of(trainer, BatchSizeFinder))
    return {name: int(parsing.lightning_getattr(trainer.lightning_module, name) or 0) for name in names}


def set_batch_sizes(trainer: Trainer, sizes: dict[str, int]) -> None:
    if callbacks_of(trainer, BatchSizeFinder):
        for name, size in sizes.items():
            parsing.lightning_setattr(trainer.lightning_module, name, size)


def continue_averaging(swa: StochasticWeightAveraging, trainer: Trainer, *, mid_epoch: bool) -> None:
    """SWA sets itself up at an epoch's start, which a run resumed in mid-epoch or at its very end does not pass."""
    swa._accumulate_grad_batches = trainer.accumulate_grad_batches
    if mid_epoch and swa._scheduler_state is not None:
        swa.on_train_epoch_start(trainer, trainer.lightning_module)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `save_checkpoint` would write. That method has no way to hand the dict to another thread."""
    return dict(trainer._checkpoint_connector.dump_checkpoint(False))
