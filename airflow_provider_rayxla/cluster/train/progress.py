"""Reporting a run's progress and where its time goes, and stopping it if its loss stays non-finite.

Losses are read a few steps late, so that no step has to wait for the device here.
"""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size

from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train.history import History, flush_loggers
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import DivergedError, RayXLAError
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.train import TrainSpec

_REPORT_SECONDS = 2.0
_LINE_SECONDS = 30.0
_WRITE_SECONDS = 30.0
_MOST_UNREAD = 200
# The newest losses stay unread, because their steps may still be running.
_IN_FLIGHT = 2
_NON_FINITE_BATCHES = 25
_REPORTED = ("step", "total_steps", "epoch", "total_epochs", "rows_per_second", "seconds_left", "seconds", "xla")
# Training is reported as waiting for data if that takes more than this share of its time.
_MOST_SHARE = 0.1
# The first steps compile and fill the queues, and a short run is not worth tuning.
_WARM_UP_BATCHES = 5
_LEAST_BATCHES = 20
_LEAST_SECONDS = 3.0


class Reporting(Callback):
    """Every rank has one, but only rank 0 has a `history` and reports progress."""

    def __init__(self, link: Link, history: History | None, started_at: float, global_batch_size: int | None) -> None:
        self.link, self.history, self.started_at, self.batch_rows = link, history, started_at, global_batch_size
        self.seconds: Counter[str] = Counter()
        self._activity, self._since = "start-up", time.monotonic()
        self._unread: list[tuple[int, torch.Tensor]] = []
        self._reading = threading.Lock()
        self._non_finite = self._batches = self._epoch = self._step = 0
        self._earlier: dict[str, float] = {}
        self._pace: deque[tuple[float, int, int]] = deque(maxlen=15)
        self._reported_at = self._said_at = self._written_at = -math.inf
        self._xla: Json = {}

    def _switch_to(self, activity: str) -> None:
        now = time.monotonic()
        self.seconds[self._activity] += now - self._since  # type: ignore[assignment]
        self._activity, self._since = activity, now
        self.link.tick()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._switch_to("waiting for data")
        self._epoch = trainer.current_epoch
        if self.history:
            self.history.begin(trainer.global_step)
            self._count_from(self.history.spent)
            self.link.last_report = partial(self._report_last, trainer, self.history)
            compiles = hasattr(trainer.strategy, "diagnostics")
            phase = "compiling" if compiles else "training"
            self.link.update(phase=phase, step=trainer.global_step, failed_step=None, **self.history.view())

    def _count_from(self, spent: Json) -> None:
        """Add to the earlier attempts' times. The time between two jobs used no workers, and is left out."""
        self._earlier, until = spent.get("seconds", {}), spent.get("updated_at", 0)
        del self.seconds["start-up"]
        activity = "restarting" if until > self.started_at else "start-up"
        self.seconds[activity] = max(0, time.time() - max(until, self.started_at))  # type: ignore[assignment]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        self._switch_to("steps")
        self._epoch, self._step = trainer.current_epoch, trainer.global_step + 1
        if self.batch_rows is None:
            try:
                self.batch_rows = extract_batch_size(batch) * trainer.world_size
            except Exception:
                self.batch_rows = 0

    def on_before_backward(self, *args: Any) -> None:
        self.link.tick()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any) -> None:
        self._batches += 1
        self.link.step = trainer.global_step
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._unread.append((trainer.global_step, loss.detach()))
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self.report(trainer, _IN_FLIGHT)
        elif len(self._unread) > _MOST_UNREAD:
            self._read_losses(trainer, _IN_FLIGHT)
        self._switch_to("waiting for data")

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._switch_to("validation")

    def on_validation_batch_end(self, *args: Any) -> None:
        self.link.tick()

    # A script may test or predict after `fit`, which counts as progress too.
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._switch_to("waiting for data")

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.link.report_last()
        if self._activity == "steps" and not (is_peer_gone(error) or isinstance(error, RayXLAError)):
            # Unlike `update`, `post` reaches the driver from any rank.
            self.link.post("update", {"failed_step": self._step, "epoch": self._epoch})

    def _report_last(self, trainer: Trainer, history: History) -> None:
        """Report the latest values, which help to explain a failure. If another rank failed, `fit` is still blocked."""
        if history.open and self._batches:
            with suppress(Exception):
                self._read_losses(trainer, 0)
            self._publish(self._progress(trainer), history)
            history.write().result()

    def _publish(self, progress: Progress, history: History, **more: Any) -> None:
        history.spent = {"seconds": progress.seconds, "updated_at": time.time() - (time.monotonic() - self._since)}
        self.link.update(**{name: getattr(progress, name) for name in _REPORTED}, **history.view(), **more)

    @contextmanager
    def saving(self, trainer: Trainer) -> Iterator[None]:
        self._switch_to("checkpoints")
        self._read_losses(trainer, 0)
        yield
        if self.history:
            self.history.mark("checkpoints", trainer.global_step)
            self.history.write()
        self._switch_to("waiting for data")
        self.report(trainer)

    def _read_losses(self, trainer: Trainer, leave: int) -> None:
        with self._reading:
            ready = self._unread[: max(0, len(self._unread) - leave)]
            del self._unread[: len(ready)]
            # Lightning has divided each loss by the number of batches that it accumulates.
            points = [(step, float(loss.cpu()) * trainer.accumulate_grad_batches) for step, loss in ready]
            if self.history:
                self.history.add("loss", list(points))
        for step, value in points:
            self._non_finite = 0 if math.isfinite(value) else self._non_finite + 1
            if self._non_finite >= _NON_FINITE_BATCHES:
                raise DivergedError(
                    f"Training diverged: the loss has been {value} for {self._non_finite} batches, up to step {step}. "
                    "Lower the learning rate, clip the gradients, or look for NaN in the data."
                )

    def report(self, trainer: Trainer, leave: int = 0, phase: str = "training") -> None:
        self._read_losses(trainer, leave)
        now = self._reported_at = time.monotonic()
        if self.history is None:
            return
        if not self._pace or now - self._pace[-1][0] >= _REPORT_SECONDS / 2:
            self._pace.append((now, self._batches, trainer.global_step))
        self._note_xla(trainer)
        progress = self._progress(trainer)
        self._publish(progress, self.history, phase=phase)
        if now - self._said_at >= _LINE_SECONDS and "loss" in self.history.latest:
            self._said_at = now
            self.link.say(_line(progress, self.history.latest))
        if now - self._written_at >= _WRITE_SECONDS:
            self._written_at = now
            flush_loggers(trainer)
            self.history.write()

    def _note_xla(self, trainer: Trainer) -> None:
        warned = self._xla.get("warning")
        self._xla = getattr(trainer.strategy, "diagnostics", dict)()
        if self._xla.get("warning") and not warned:
            self.link.say(f"WARNING: {self._xla['warning']}")

    def _spent(self) -> dict[str, float]:
        """The seconds spent on each activity, over all attempts of the run."""
        own: dict[str, float] = dict(self.seconds)
        # Compiling happens inside steps, and a little of it in start-up and validation.
        own["compiling"] = min(self._xla.get("compile_seconds", 0), own.get("steps", 0))
        own["steps"] = own.get("steps", 0) - own["compiling"]
        return {name: round(self._earlier.get(name, 0) + own.get(name, 0), 1) for name in self._earlier | own}

    def _progress(self, trainer: Trainer) -> Progress:
        total, step, now = _total_steps(trainer), trainer.global_step, time.monotonic()
        then, batches, steps = self._pace[0] if self._pace else (now, self._batches, step)
        moved = now > then and step > steps
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
        rows = (self._batches - batches) * (self.batch_rows or 0)
        return Progress(
            step=step,
            total_steps=total,
            epoch=self._epoch,
            total_epochs=epochs,
            rows_per_second=round(rows / (now - then)) if moved else None,
            seconds_left=round(max(0, total - step) * (now - then) / (step - steps)) if total and moved else None,
            seconds=self._spent(),
            xla=self._xla or None,
        )

    def summary(self) -> str:
        seconds = ", ".join(f"{name} {value:.0f} s" for name, value in self._spent().items() if value)
        xla = self._xla
        fallbacks = f"; on the CPU instead: {', '.join(xla['cpu_fallbacks'])}" if xla.get("cpu_fallbacks") else ""
        compiled = (
            f" XLA compiled {xla['compilations']} graphs in {xla['compile_seconds']:.1f} s{fallbacks}." if xla else ""
        )
        return f"Time: {seconds}.{compiled}"


def _total_steps(trainer: Trainer) -> int | None:
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    if trainer.max_epochs and trainer.max_epochs > 0 and math.isfinite(trainer.num_training_batches):
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits.append(trainer.max_epochs * per_epoch * max(1, len(trainer.optimizers)))
    return min(limits, default=None)


def _line(progress: Progress, latest: Mapping[str, float | None]) -> str:
    def of(total: int | None) -> str:
        return f"/{total}" if total else ""

    parts = [
        f"Epoch {(progress.epoch or 0) + 1}{of(progress.total_epochs)}",
        f"step {progress.step}{of(progress.total_steps)}",
        *(f"{name} {'NaN' if value is None else format(value, '.4g')}" for name, value in list(latest.items())[:4]),
    ]
    if progress.rows_per_second:
        parts.append(f"{progress.rows_per_second:,} rows/s")
    if progress.seconds_left:
        parts.append(f"{timedelta(seconds=progress.seconds_left)} left")
    return ", ".join(parts)


def advice_for(spec: TrainSpec) -> str:
    if spec.global_batch_size is None:
        return "Raise your DataLoader's num_workers, or prepare the rows in a preprocessing task."
    if spec.model.collate:
        return "Raise collate_workers, or move what is the same in every epoch from collate into the transform."
    return "Give the nodes a faster link to the store, or a cache that holds the split (RAYXLA_FEED_CACHE_BYTES)."


class DataWait:
    """Warns once, with `advice`, if training spends much of its time waiting for batches."""

    def __init__(self, say: Callable[[str], None], advice: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.say, self.advice, self.clock = say, advice, clock
        self._batches, self._waited, self._said = 0, 0.0, False
        self._since = self._asked_at = 0.0

    def asking(self) -> None:
        self._asked_at = self.clock()

    def received(self) -> None:
        now = self.clock()
        self._batches += 1
        if self._batches <= _WARM_UP_BATCHES:
            self._since = now
            return
        self._waited += now - self._asked_at
        seconds = now - self._since
        if (
            not self._said
            and self._batches >= _LEAST_BATCHES
            and seconds >= _LEAST_SECONDS
            and self._waited > _MOST_SHARE * seconds
        ):
            self._said = True
            self.say(f"WARNING: Training waits for data {self._waited / seconds:.0%} of the time. {self.advice}")
