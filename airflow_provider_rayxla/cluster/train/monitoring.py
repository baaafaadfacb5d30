"""The metric by which a run picks its best checkpoint, and whether a lower or a higher value of it is better."""

from collections.abc import Iterator
from dataclasses import replace

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import Metric

from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.scoring import ScoringRecorder
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.scoring import Directions
from airflow_provider_rayxla.store.models import directions
from airflow_provider_rayxla.upstream.lightning import trainers


class Monitoring(Callback):
    """Sets the attempt's `metric_mode`, or fails, as early as it can. That is usually before the first step."""

    def __init__(self, attempt: Attempt, recorder: ScoringRecorder) -> None:
        self.attempt, self.recorder = attempt, recorder
        self._logged: set[str] = set()
        self._settled = False

    def known(self, trainer: Trainer) -> Directions:
        """The direction that the model, the callbacks and the task give each metric. Its name is not considered."""
        given, start = self.attempt.payload.spec, self.attempt.start
        # A resumed run makes no sanity check, so it has not yet seen the objects that validation logs.
        earlier = start.metadata.scoring.directions if start.own and start.metadata and start.metadata.scoring else {}
        known = {
            name: {"torchmetrics": said["torchmetrics"]} for name, said in earlier.items() if "torchmetrics" in said
        }
        known |= self.recorder.directions(trainer)
        for name, said in self._of_callbacks(trainer):
            known[name] = {**known.get(name, {}), **said}
        if given.monitor and given.metric_mode:
            known[given.monitor] = {**known.get(given.monitor, {}), "training": given.metric_mode}
        return known

    def _of_callbacks(self, trainer: Trainer) -> Iterator[tuple[str, dict[str, str]]]:
        """The directions in the user's callbacks. "min" is Lightning's default, so it counts only if `trainer_kwargs`
        says it.
        """
        entries = builders.as_list(self.attempt.spec.trainer_kwargs.get("callbacks"))
        arguments = [entry.get("init_args") or {} for entry in entries if isinstance(entry, dict)]
        spelt_out = [(one.get("monitor"), one.get("mode")) for one in arguments]
        for kind in (ModelCheckpoint, EarlyStopping):
            for one in trainers.callbacks_of(trainer, kind):
                if one.monitor and (one.mode == "max" or (one.monitor, one.mode) in spelt_out):  # type: ignore[attr-defined]
                    yield one.monitor, {kind.__name__: one.mode}  # type: ignore[attr-defined]

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.check(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning logs a torchmetrics object only if it is among the model's modules.
        objects = (one for one in module.modules() if isinstance(one, Metric))
        self.check(trainer, last_chance=all(one.higher_is_better is None for one in objects))

    def on_train_batch_end(self, trainer: Trainer, *args: object) -> None:
        if trainer.global_step <= 1:
            self.check(trainer)

    def check(self, trainer: Trainer, *, last_chance: bool = False) -> None:
        """Decide the direction. This waits while the model may still log the metric as a torchmetrics object that has
        one.
        """
        monitor = self.attempt.spec.monitor
        if monitor is None or self._settled:
            return
        self._logged |= trainer.callback_metrics.keys()
        if monitor in self._logged or last_chance:
            mode = self._mode(monitor, self.known(trainer).get(monitor, {}))
            self.attempt.spec, self._settled = replace(self.attempt.spec, metric_mode=mode), True

    def _mode(self, monitor: str, known: dict[str, str]) -> str:
        given = self.attempt.payload.spec
        said = directions.with_name(monitor, known)
        if given.monitor is None:
            return self._as_model_checkpoint(monitor, said)
        if given.metric_mode:
            return given.metric_mode
        # A resumed run keeps its direction, even if that came from an earlier release's default.
        if not said and self.attempt.spec.metric_mode:
            return self.attempt.spec.metric_mode
        try:
            return directions.settle(monitor, said)
        except ConfigurationError as error:
            near = "" if monitor in self._logged else did_you_mean(monitor, self._logged)
            raise ConfigurationError(error.message + near) from None

    def _as_model_checkpoint(self, monitor: str, said: dict[str, str]) -> str:
        """Use the mode of the user's ModelCheckpoint, so that both pick the same checkpoint. Fail if it is
        contradicted.
        """
        mode, given = self.attempt.spec.metric_mode, self.attempt.payload.spec.metric_mode
        assert mode is not None
        if not said and given:
            said = {"metric_mode": given}
        # An earlier release may have begun this run with a wrong mode. It continues in the right direction.
        if self.attempt.start.own and len(set(said.values())) == 1:
            return next(iter(said.values()))
        if others := [who for who in said if said[who] != mode]:
            raise ConfigurationError(
                f"ModelCheckpoint keeps the {mode} {monitor!r}, but {others[0]} says that the {said[others[0]]} is "
                "the best. Set that callback's mode, or give this task both monitor and metric_mode."
            )
        return mode
