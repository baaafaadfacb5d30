"""The user's loggers: our history listens to them, their files are kept whole, and a resume continues them."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from airflow_provider_rayxla.cluster.train.history import History
from airflow_provider_rayxla.cluster.trainer.builders import QuietLogger
from airflow_provider_rayxla.upstream.lightning import trainers


def listen(trainer: Trainer, history: History | None) -> None:
    """Values arrive at Lightning's own pace, which is when they are read from the device anyway."""
    if not trainer.loggers:
        trainer.loggers = [QuietLogger(trainer.default_root_dir)]
    first = trainer.loggers[0]
    log = first.log_metrics

    def heard(metrics: Mapping[str, float], step: int | None = None) -> None:
        if history and history.open:
            history.add_logged(metrics, trainer.global_step)
        log(metrics, step)  # type: ignore[arg-type]

    first.log_metrics = heard  # type: ignore[method-assign]


def _local(trainer: Trainer) -> list[CSVLogger | TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]


def open_folders(trainer: Trainer) -> None:
    """Before an earlier attempt's files are back: a logger would else number a new version, or delete its old file."""
    for logger in _local(trainer):
        logger.experiment  # noqa: B018
    for callback in trainers.callbacks_of(trainer, Callback):
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            callback.overwrite = True  # type: ignore[attr-defined]


def flush(trainer: Trainer) -> None:
    for logger in _local(trainer) if trainer.is_global_zero else ():
        if isinstance(logger, CSVLogger):
            logger.save()
        elif writer := trainers.open_writer(logger):
            writer.flush()


def _tables(trainer: Trainer) -> Iterator[tuple[int, Any, Path, list[list[str]]]]:
    for number, logger in enumerate(trainer.loggers if trainer.is_global_zero else ()):
        if isinstance(logger, CSVLogger) and (path := Path(logger.experiment.metrics_file_path)).exists():
            yield number, logger.experiment, path, list(csv.reader(path.read_text().splitlines()))


def count_rows(trainer: Trainer) -> dict[int, int]:
    return {number: len(rows) for number, _, _, rows in _tables(trainer)}


def continue_tables(trainer: Trainer, counts: Mapping[int, int]) -> None:
    """Cut each CSV file back to what it held at the checkpoint, since the later steps are taken again."""
    for number, writer, path, rows in _tables(trainer):
        if kept := rows[: counts.get(number, 0)]:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(kept)
            writer.metrics_keys = kept[0]
        else:
            path.unlink()
