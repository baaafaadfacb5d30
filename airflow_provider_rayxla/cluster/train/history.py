"""What a run logs.

`History` keeps every value in the store, and thinned curves for the UI. The functions below it connect it to the user's
loggers, and let those loggers continue their files after a resume.
"""

import csv
import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.cluster.trainer.builders import QuietLogger
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.store.models.curves import Curves, Point
from airflow_provider_rayxla.upstream.lightning import trainers, user_objects

_MOST_MARKS = 100


class History:
    """Only rank 0 has one. It continues the curves of the run's earlier attempts."""

    def __init__(self, run: Run, attempt: int) -> None:
        self.run, self.attempt = run, attempt
        self.curves = Curves()
        self.open = True
        # Whether MLflow gets the logged values from the user's own logger, and so not from here.
        self.has_mlflow_logger = False
        self.marks: dict[str, list[int]] = {"checkpoints": [], "resumes": []}
        self.latest: dict[str, float | None] = {}
        # `seconds` has the run's time by activity, and `updated_at` is the moment up to which it is counted.
        self.spent: Json = {}
        self._start_step = self._chunks = 0
        self._unwritten: dict[str, list[Point]] = {}
        self._failed: list[tuple[str, Json]] = []
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rayxla-history")

    def begin(self, step: int) -> None:
        self._start_step = step
        earlier = self.run.curves() or {}
        self.spent = {key: earlier[key] for key in ("seconds", "updated_at") if key in earlier}
        if step and earlier:
            self.curves = Curves(earlier["curves"], until=step)
            self.marks = {kind: [at for at in steps if at <= step] for kind, steps in earlier["marks"].items()}
        if step:
            self.mark("resumes", step)

    def mark(self, kind: str, step: int) -> None:
        with self._lock:
            self.marks[kind] = [*self.marks[kind], step][-_MOST_MARKS:]

    def add(self, name: str, points: list[tuple[int, float | None]]) -> None:
        plain: list[Point] = [
            (step, value if value is None or math.isfinite(value) else None) for step, value in points
        ]
        if plain:
            with self._lock:
                self._unwritten.setdefault(name, []).extend(plain)
                self.curves.extend(name, plain)
                self.latest[name] = plain[-1][1]

    def add_logged(self, metrics: Mapping[str, Any], step: int) -> None:
        # A logger may be given text or tables too. The loss of every step is recorded already.
        for name, value in metrics.items():
            with suppress(ConfigurationError):
                # TensorBoard's logger writes an `hp_metric` of -1, to have a column for it.
                if name != "epoch" and (name != "hp_metric" or value != -1):
                    self.add("loss (logged)" if name == "loss" else name, [(step, plain_metrics({name: value})[name])])

    def view(self) -> Json:
        with self._lock:
            return {
                "curves": self.curves.bounded(),
                "curves_omitted": len(self.curves.omitted),
                "marks": {**self.marks},
            }

    def write(self) -> Future[None]:
        with self._lock:
            series, self._unwritten = self._unwritten, {}
        self._chunks += 1
        body = {"start_step": self._start_step, "series": series, "has_mlflow_logger": self.has_mlflow_logger}
        chunk = self.run.history_uri(self.attempt, self._chunks), body
        return self._writer.submit(self._write, [chunk] if series else [], self.view() | self.spent)

    def _write(self, chunks: list[tuple[str, Json]], view: Json) -> None:
        self._failed += chunks
        # If the store is down, the chunks are kept and written with the next one.
        with suppress(StoreError):
            while self._failed:
                self.run.store.write(self._failed[0][0], "history", self._failed[0][1])
                self._failed.pop(0)
            self.run.write_curves(view)

    def close(self) -> None:
        self.write()
        self.open = False
        self._writer.shutdown()


def listen_to_loggers(trainer: Trainer, history: History | None) -> None:
    """Record the values when Lightning logs them. It has read them from the device by then, so no step waits."""
    if not trainer.loggers:
        trainer.loggers = [QuietLogger(trainer.default_root_dir)]

    def record(metrics: Mapping[str, float]) -> None:
        if history and history.open:
            history.add_logged(metrics, trainer.global_step)

    user_objects.before_log_metrics(trainer.loggers[0], record)


def _file_loggers(trainer: Trainer) -> list[CSVLogger | TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]


def open_loggers(trainer: Trainer) -> None:
    """Have the loggers create their folders. Call this before an earlier attempt's files are restored.

    A logger that found those files would start a new version, or delete its old file.
    """
    for logger in _file_loggers(trainer):
        logger.experiment  # noqa: B018
    for callback in trainers.callbacks_of(trainer, Callback):
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            callback.overwrite = True  # type: ignore[attr-defined]


def flush_loggers(trainer: Trainer) -> None:
    if not trainer.is_global_zero:
        return
    for logger in _file_loggers(trainer):
        if isinstance(logger, CSVLogger):
            logger.save()
        elif writer := trainers.open_writer(logger):
            writer.flush()


def _csv_files(trainer: Trainer) -> Iterator[tuple[int, Any, Path, list[list[str]]]]:
    if not trainer.is_global_zero:
        return
    for number, logger in enumerate(trainer.loggers):
        if isinstance(logger, CSVLogger) and (path := Path(logger.experiment.metrics_file_path)).exists():
            yield number, logger.experiment, path, list(csv.reader(path.read_text().splitlines()))


def count_csv_rows(trainer: Trainer) -> dict[int, int]:
    return {number: len(rows) for number, _, _, rows in _csv_files(trainer)}


def rewind_csv_files(trainer: Trainer, counts: Mapping[int, int]) -> None:
    """Cut each CSV file back to what it held at the checkpoint, since the later steps are taken again."""
    for number, writer, path, rows in _csv_files(trainer):
        if kept := rows[: counts.get(number, 0)]:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(kept)
            writer.metrics_keys = kept[0]
        else:
            path.unlink()
