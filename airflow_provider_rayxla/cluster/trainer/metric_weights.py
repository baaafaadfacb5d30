"""Making every row count exactly once in validation and testing, whether or not the model said `sync_dist`."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torchmetrics import Metric

from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream.lightning import logged_values, user_objects
from airflow_provider_rayxla.usercode.batching import Batching


def evaluation_feed(dataset: Dataset, split: str, global_batch_size: int, batching: Batching) -> EvaluationFeed:
    place = process.current()
    if place.spans_hosts:
        # The hosts of one mesh hold one global batch, so each reads all rows.
        return EvaluationFeed(dataset, split, global_batch_size, 1, Batching(batching.seed, 0, batching.collate))
    return EvaluationFeed(dataset, split, global_batch_size, place.world_size, batching)


def _reduction(options: dict[str, Any]) -> str:
    function = options.get("reduce_fx", "mean")
    return str(getattr(function, "__name__", function)).lower()


class EveryRowOnce(Callback):
    """Weights each logged value by the rows of its batch and reduces it over the ranks. A padding batch gets no weight.

    `rows_in` says how many rows of a batch count. Without it, Lightning infers the batch size as usual.
    """

    def __init__(self, rows_in: Callable[[int], int] | None) -> None:
        self.rows_in = rows_in
        self._rows: int | None = None
        self._in_batch = False
        self._names: dict[str, None] = {}
        self._saved: list[tuple[Metric, dict[str, Any]]] = []

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **options: Any) -> None:
        if not isinstance(value, Metric) and not options.get("rank_zero_only") and len(args) < 5:
            reduction = _reduction(options)
            # A value that is logged at the epoch's end usually covers all ranks already, so a sum would multiply it.
            if self._in_batch or reduction in ("mean", "avg"):
                options["sync_dist"] = True
                self._names[name] = None
            if self._in_batch and self._rows is not None and (self._rows == 0 or options.get("batch_size") is None):
                options["batch_size"] = self._rows
            if self._in_batch and self._rows == 0 and reduction in ("mean", "avg", "sum"):
                value = torch.zeros_like(value) if isinstance(value, torch.Tensor) else 0.0
        log(name, value, *args, **options)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        logged_values.forget_how_values_were_logged(trainer)
        user_objects.wrap_log(module, self._log)

    def _batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int, *args: Any) -> None:
        self._in_batch, self._rows = True, self.rows_in(index) if self.rows_in else None
        metrics = [metric for metric in module.modules() if isinstance(metric, Metric)] if self._rows == 0 else []
        self._saved = [(metric, logged_values.save_metric(metric)) for metric in metrics]

    def _batch_end(self, *args: Any) -> None:
        for metric, state in self._saved:
            logged_values.restore_metric(metric, state)

    def _epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._in_batch = False
        control.agree("the names that they log", list(self._names), "Log the same names for every batch.")

    def _end(self, trainer: Trainer, module: LightningModule) -> None:
        user_objects.unwrap_log(module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # A learning rate finder may validate next. It removes the callbacks, so its values are logged with other
        # options.
        logged_values.forget_how_values_were_logged(trainer)

    on_validation_start = on_test_start = _start  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = _batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = _batch_end  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = _epoch_end  # type: ignore[assignment]
    on_validation_end = on_test_end = _end  # type: ignore[assignment]
