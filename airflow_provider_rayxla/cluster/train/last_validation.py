"""Validates at the end of `rayxla run --max-steps`, so that a trial also tests validation and has a best checkpoint."""

from typing import Any

from lightning.pytorch import Callback, Trainer


class LastValidation(Callback):
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        # Lightning validates before it stops early, but not at `max_steps` in mid-epoch.
        trainer.should_stop = trainer.should_stop or trainer.global_step == trainer.max_steps
