"""When to save a checkpoint, and what goes into it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.checkpoints.publishing import Pending
from airflow_provider_rayxla.checkpoints.reading import TAG
from airflow_provider_rayxla.checkpoints.snapshots import snapshot
from airflow_provider_rayxla.cluster.feed.loaders import TrainingFeed
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.monitoring import Monitoring
from airflow_provider_rayxla.cluster.train.progress import Reporting
from airflow_provider_rayxla.cluster.train.proving import Proving
from airflow_provider_rayxla.cluster.train.resuming import Resuming
from airflow_provider_rayxla.cluster.train.user_checkpoints import Retention
from airflow_provider_rayxla.distributed import control, drift, process, shards
from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.strategies import decisions
from airflow_provider_rayxla.upstream.lightning import logged_values, loops, trainers

_LAST_HOOKS = ("on_train_end", "on_fit_end")
# How often Ray is asked whether a node is being preempted. The shortest notice that a cloud gives is 30 s.
_PREEMPTION_CHECK_SECONDS = 2.0


class Saving(Callback):
    """Saves at every epoch's end, at the interval, and after each validation that could give a new best.

    All ranks take part in every save.
    """

    def __init__(
        self,
        attempt: Attempt,
        reporting: Reporting,
        resuming: Resuming,
        retention: Retention,
        monitoring: Monitoring,
        proving: Proving,
    ) -> None:
        self.attempt, self.reporting, self.resuming, self.retention = attempt, reporting, resuming, retention
        self.monitoring, self.proving = monitoring, proving
        self._before_end: Any = None
        self._saved_at = self._checked_at = self._next_preemption_check = time.monotonic()
        self._step = self._next_check_step = self._checked_step = 0
        self._validated_step: int | None = None
        self._before_validation: dict[str, Any] = {}
        self._validation_names: set[str] = set()

    @property
    def spec(self) -> TrainSpec:
        return self.attempt.spec

    def state_dict(self) -> dict[str, Any]:
        # A resumed run gets the last validation's values back, and must not mistake them for training metrics.
        return {"validation_names": sorted(self._validation_names)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validation_names = set(state_dict["validation_names"])

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        def unless_tuning(action: Callable[[], None]) -> Callable[[], None]:
            # A learning rate or batch size finder runs the same loops, but removes the callbacks meanwhile.
            return lambda: action() if trainers.callbacks_of(trainer, Saving) else None

        loops.after_each_batch(trainer, unless_tuning(partial(self._after_batch, trainer)))
        loops.after_each_epoch(trainer, unless_tuning(partial(self._save, trainer, epoch_end=True)))
        loops.before_train_end(trainer, unless_tuning(partial(self._checksum_before_last_hooks, trainer)))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = self._checked_step = trainer.global_step
        self._saved_at = self._checked_at = time.monotonic()
        self.attempt.fetched_shards = None
        self.retention.saving()
        # A dry run, so that what cannot be saved fails now and not after the first epoch.
        snapshot(trainers.dump_checkpoint(trainer), lambda tensor, _: tensor)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        self._validation_names |= {name for name in metrics if metrics[name] is not self._before_validation.get(name)}
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step

    def _after_batch(self, trainer: Trainer) -> None:
        before, self._step = self._step, trainer.global_step
        # Do not save between optimizer steps, when gradients are partly accumulated. Do not save after the last batch
        # either, because the checkpoint at the epoch's end follows.
        if (
            self._step == before
            or trainer.is_last_batch
            or self._step == trainer.max_steps
            or loops.stops_early(trainer)
        ):
            return
        every = self.spec.checkpoint_steps
        due = self._time_is_up() or (every and self._step // every > before // every)
        if due or (self.spec.monitor in self._validation_names and self._validated_step == self._step):
            self._save(trainer, epoch_end=False)

    def _time_is_up(self) -> bool:
        """Whether the interval has passed, or a node is about to be preempted.

        Rank 0 decides for all. It also names the step of the next check, so that most steps need no broadcast.
        """
        if self._step < self._next_check_step:
            return False
        now, interval = time.monotonic(), self.spec.checkpoint_seconds or math.inf
        pace = (self._step - self._checked_step) / max(now - self._checked_at, 1e-6)
        pause = min(100, int(pace * min(interval / 10, _PREEMPTION_CHECK_SECONDS)))
        answer = now - self._saved_at >= interval, now >= self._next_preemption_check, self._step + pause
        due, check_preemption, self._next_check_step = control.broadcast("deciding on a checkpoint", answer)
        self._checked_at, self._checked_step = now, self._step
        if check_preemption and self.attempt.link.preempted():
            self._next_preemption_check = math.inf
            return True
        if check_preemption:
            self._next_preemption_check = now + _PREEMPTION_CHECK_SECONDS
        return due

    def _metrics(self, trainer: Trainer, epoch_end: bool) -> dict[str, float | None]:
        """The metrics that were measured on the current weights. Those of an earlier validation are left out."""
        validated = self._validated_step == trainer.global_step
        metrics = plain_metrics(
            {
                name: value
                for name, value in trainer.callback_metrics.items()
                if (validated if name in self._validation_names else epoch_end)
            }
        )
        metrics = self._over_ranks(metrics, logged_values.unsynced_reductions(trainer))
        # Only the task's own monitor is checked here. A ModelCheckpoint checks its monitor itself.
        monitor = self.attempt.payload.spec.monitor
        complete = epoch_end and (validated or not trainer.enable_validation)
        if monitor and complete and monitor not in metrics:
            raise ConfigurationError(
                f"monitor is {monitor!r}, but the model logs {sorted(metrics)}.{did_you_mean(monitor, metrics)}"
            )
        return metrics

    def _over_ranks(self, own: Metrics, reductions: Mapping[str, Callable[[Any], float]]) -> Metrics:
        """Combine each metric, since one that was logged in training without `sync_dist` covers one rank's rows."""
        ranks = control.gather("sharing the metrics", own)
        # The hosts of one mesh have all logged the same global values.
        reductions = {} if process.current().spans_hosts else reductions
        values: dict[str, Any] = {name: [one[name] for one in ranks if name in one] for name in own}
        return {
            name: None if None in of else reductions.get(name, decisions.mean_of)(of) for name, of in values.items()
        }

    def _save(self, trainer: Trainer, *, epoch_end: bool) -> None:
        with self.reporting.saving(trainer):
            metrics = self._metrics(trainer, epoch_end)
            self.monitoring.check(trainer)
            self.retention.saving()
            content = self._content(trainer)
            resume = self.resuming.capture(trainer, content, epoch_end=epoch_end)
            loaders = loops.training_loaders(trainer)
            seekable = all(isinstance(one, TrainingFeed) or hasattr(one, "load_state_dict") for one in loaders)
            finished = epoch_end and loops.stops_early(trainer)
            self._submit(trainer, {**content, **resume}, metrics, epoch_end, epoch_end or seekable, finished)
        self._saved_at = time.monotonic()

    def _content(self, trainer: Trainer) -> Json:
        content = trainers.dump_checkpoint(trainer)
        if trainer.world_size > 1:
            drift.check(trainer.lightning_module, trainer.global_step)
        return content

    def _submit(
        self, trainer: Trainer, content: Json, metrics: Metrics, epoch_end: bool, resumable: bool, finished: bool
    ) -> None:
        publisher, staged, weights = self.attempt.publisher, None, content["state_dict"]
        parameters = [name for name, _ in trainer.lightning_module.named_parameters(remove_duplicate=False)]
        if self.spec.checkpoint_format == "sharded":
            # Imported here, because torch.distributed.checkpoint is slow to import.
            from airflow_provider_rayxla.checkpoints.shard_writing import Staged

            staged = Staged(content, parameters)
            content = staged.rest
        else:
            content = snapshot(content, lambda tensor, _: shards.on_first_worker(tensor))
        proof = self.proving.entry(trainer, weights, content["state_dict"])
        if publisher:
            content = {**content, **self.attempt.extras, **proof, TAG: "checkpoint"}
            step, epoch = trainer.global_step, trainer.current_epoch - epoch_end
            pending = Pending(content, parameters, step, epoch, epoch_end, resumable, finished, metrics, staged)
            publisher.submit(
                replace(pending, metric_mode=self.spec.metric_mode, scoring=self._scoring(trainer, metrics))
            )

    def _scoring(self, trainer: Trainer, metrics: Metrics) -> Scoring:
        scoring = self.monitoring.recorder.scoring(trainer, metrics)
        return replace(
            scoring,
            batches=scoring.batches if self._validated_step == trainer.global_step else None,
            directions=self.monitoring.known(trainer),
            of_training=[name for name in metrics if name not in self._validation_names],
        )

    def _digest(self, trainer: Trainer) -> Any:
        """A checksum of this worker's part of the weights. It is computed on the host, since a GPU sums in another
        order.
        """
        weights = trainers.dump_checkpoint(trainer)["state_dict"]
        tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
        own = (one for one in tensors.values() if trainer.is_global_zero or shards.is_shared(one))
        # A tensor that is sharded only over this worker's devices may be gathered by the end of `fit`, so it is read
        # whole.
        parts = (shards.pieces(one).values() if shards.is_shared(one) else [shards.whole(one)] for one in own)
        return list(tensors), drift.digest(piece for pieces in parts for piece in pieces).tobytes()

    def _checksum_before_last_hooks(self, trainer: Trainer) -> None:
        owners = [trainer.lightning_module, *trainers.callbacks_of(trainer, Callback)]
        hooks = {getattr(getattr(one, name), "__func__", None) for one in owners for name in _LAST_HOOKS}
        stock = {getattr(kind, name) for kind in (LightningModule, Callback) for name in _LAST_HOOKS}
        if any(control.gather("ending the training", bool(hooks - stock))):
            self._before_end = [self._digest(trainer)]

    def after_fit(self, trainer: Trainer) -> None:
        """Save once more if a final hook changed the weights, as SWA's does. That checkpoint has no metrics."""
        if not self._before_end or not trainer.global_step:
            return
        if any(control.gather("looking at the final weights", self._digest(trainer) != self._before_end[0])):
            self.attempt.link.say(
                "The weights changed as training ended. The last checkpoint has them, with no metrics."
            )
            self._submit(trainer, self._content(trainer), {}, epoch_end=True, resumable=False, finished=False)
