"""Patches of single objects that the user's code made: a Trainer, its strategy, a logger, a callback or a model.

The user chooses these objects' classes, so we cannot supply a subclass. Each function says why no hook would do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from airflow_provider_rayxla.upstream.patching import replaced


def when_weights_load(trainer: Trainer, action: Callable[[], None]) -> None:
    """Run `action` once, at the moment when Lightning would load a checkpoint's weights.

    That is before the strategy's setup, or after it if the model is never whole on a worker. A callback's `setup` comes
    before the model has all its layers, and `on_fit_start` comes after the strategy has moved it to the device.
    """
    strategy, setup = trainer.strategy, trainer.strategy.setup

    def setup_with_action(trainer: Trainer) -> None:
        strategy.setup = setup  # type: ignore[method-assign]
        if strategy.restore_checkpoint_after_setup:
            setup(trainer)
            action()
        else:
            action()
            setup(trainer)

    strategy.setup = setup_with_action  # type: ignore[method-assign]


def before_log_metrics(logger: Logger, listener: Callable[[Mapping[str, float]], None]) -> None:
    """Show `listener` what `logger` is given. A logger of our own would appear in the user's `trainer.loggers`."""
    log_metrics = logger.log_metrics

    def with_listener(metrics: Mapping[str, float], step: int | None = None) -> None:
        listener(metrics)
        log_metrics(metrics, step)  # type: ignore[arg-type]

    logger.log_metrics = with_listener  # type: ignore[method-assign]


def after_save_checkpoint(trainer: Trainer, action: Callable[[Any], object]) -> None:
    """Call `action` with the path on every rank. Lightning calls a `CheckpointIO` to save on rank 0 only."""
    save = trainer.save_checkpoint

    def save_then_act(filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(filepath, *args, **kwargs)
        action(filepath)

    trainer.save_checkpoint = save_then_act  # type: ignore[method-assign]


def skip_on_fit_start(callback: Callback) -> None:
    """The callback stays in the Trainer's list, where the user's code may look for it."""
    callback.on_fit_start = lambda *args: None  # type: ignore[method-assign]


def hide_process_group(trainer: Trainer) -> None:
    """Let `trainer` validate, test and predict as if this were the only process.

    torchmetrics and `prepare_data` ask PyTorch whether there is a process group, whatever the Trainer's strategy is.
    They would then wait for ranks that never join.
    """
    for name in ("validate", "test", "predict"):
        without_group = replaced(torch.distributed, "is_initialized", lambda: False)
        setattr(trainer, name, without_group(getattr(trainer, name)))


def replace_loader(
    owner: LightningDataModule | LightningModule, hook: str, loader: Callable[[], Any], setup_stage: str
) -> None:
    """Make `loader` the method `hook` of `owner`, whose `setup` then always gets `setup_stage`.

    Lightning ties each step to one loader and stage, but evaluation may run `test_step` on the validation split.
    """
    setup = owner.setup
    setattr(owner, hook, loader)
    owner.setup = lambda stage: setup(setup_stage)  # type: ignore[method-assign]
