"""When to save a checkpoint, and what goes into it."""

import time
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
from airflow_provider_rayxla.cluster.train import resume_callback
from airflow_provider_rayxla.cluster.train.checkpoint_publisher import Pending, Publisher
from airflow_provider_rayxla.cluster.train.progress_callback import Reporting
from airflow_provider_rayxla.cluster.train.snapshots import snapshot
from airflow_provider_rayxla.cluster.trainer import internals
from airflow_provider_rayxla.cluster.trainer.builders import to_host
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.models.checkpoints import plain_metrics
from airflow_provider_rayxla.xla import control, process


class Saving(Callback):
    """Saves at every epoch's end, at the interval, and after each validation that could give a new best.

    Only rank 0 has a `publisher`, but all ranks take part in every save.
    """

    def __init__(self, spec: TrainSpec, publisher: Publisher | None, reporting: Reporting) -> None:
        self.spec, self.publisher, self.reporting = spec, publisher, reporting
        self._saved_at = self._asked_at = time.monotonic()
        self._step = self._next_question = self._asked_step = 0
        self._validated_step: int | None = None
        self._before_validation: dict[str, Any] = {}
        self._validation_names: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        # A resumed run has the last validation's values, and must still know that they are not its training's.
        return {"validation_names": sorted(self._validation_names)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validation_names = set(state_dict["validation_names"])

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        internals.after_each_batch(trainer, partial(self._after_batch, trainer))
        internals.after_each_epoch(trainer, partial(self._save, trainer, epoch_end=True))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = self._asked_step = trainer.global_step
        self._saved_at = self._asked_at = time.monotonic()
        # A dry run, so that what cannot be saved fails now and not after the first epoch.
        snapshot(internals.dump_checkpoint(trainer), lambda tensor: tensor)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        self._validation_names |= {name for name in metrics if metrics[name] is not self._before_validation.get(name)}
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step

    def _after_batch(self, trainer: Trainer) -> None:
        before, self._step = self._step, trainer.global_step
        # Without an optimizer step, gradients are half accumulated. At the end, the epoch's own save follows.
        if (
            self._step == before
            or trainer.is_last_batch
            or self._step == trainer.max_steps
            or internals.stops_early(trainer)
        ):
            return
        every = self.spec.checkpoint_steps
        due = self._step // every > before // every if every else self._time_is_up()
        if due or (self.spec.monitor in self._validation_names and self._validated_step == self._step):
            self._save(trainer, epoch_end=False)

    def _time_is_up(self) -> bool:
        """By rank 0's clock. It also says when to ask next, so that most steps need no exchange."""
        if self.spec.checkpoint_seconds is None or self._step < self._next_question:
            return False
        now = time.monotonic()
        pace = (self._step - self._asked_step) / max(now - self._asked_at, 1e-6)
        pause = min(100, int(pace * min(self.spec.checkpoint_seconds / 10, 5)))
        answer = now - self._saved_at >= self.spec.checkpoint_seconds, self._step + pause
        due, self._next_question = control.broadcast("deciding on a checkpoint", answer)
        self._asked_at, self._asked_step = now, self._step
        return due

    def _metrics(self, trainer: Trainer, epoch_end: bool) -> dict[str, float | None]:
        """Only what was measured on these very weights. An older validation says nothing about them."""
        validated = self._validated_step == trainer.global_step
        metrics = plain_metrics(
            {
                name: value
                for name, value in trainer.callback_metrics.items()
                if (validated if name in self._validation_names else epoch_end)
            }
        )
        monitor = self.spec.monitor
        complete = epoch_end and (validated or not trainer.enable_validation)
        if monitor and complete and monitor not in metrics:
            raise ConfigurationError(
                f"monitor is {monitor!r}, but the model logs {sorted(metrics)}.{did_you_mean(monitor, metrics)}"
            )
        return metrics

    def _save(self, trainer: Trainer, *, epoch_end: bool) -> None:
        with self.reporting.saving(trainer):
            metrics = self._metrics(trainer, epoch_end)
            content = internals.dump_checkpoint(trainer)
            own = snapshot(resume_callback.capture(trainer, content), to_host, "the state of the data loader")
            ranks = control.gather("saving a checkpoint", own)
            if self.publisher or process.current().spans_hosts:
                content = snapshot(content, to_host)
            if self.publisher:
                content[resume_callback.KEY] = {"epoch_end": epoch_end, "ranks": ranks}
                loaders = internals.training_loaders(trainer)
                seekable = all(isinstance(one, TrainingFeed) or hasattr(one, "load_state_dict") for one in loaders)
                pending = Pending(
                    content=content,
                    parameters=[name for name, _ in trainer.lightning_module.named_parameters()],
                    step=trainer.global_step,
                    epoch=trainer.current_epoch - epoch_end,
                    epoch_end=epoch_end,
                    resumable=epoch_end or seekable,
                    finished=epoch_end and internals.stops_early(trainer),
                    metrics=metrics,
                )
                self.publisher.submit(pending)
        self._saved_at = time.monotonic()
