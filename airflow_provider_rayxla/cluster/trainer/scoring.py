"""Recording how validation and testing measured the metrics: on which batches, and with which torchmetrics objects."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from airflow_provider_rayxla.cluster.trainer.metric_weights import EveryRowOnce
from airflow_provider_rayxla.distributed import control, process, shards
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.scoring import Batches, Directions, Scoring
from airflow_provider_rayxla.upstream.lightning import logged_values


def _is_batch_independent(metric: Metric) -> bool:
    """True of torchmetrics' own scores. `MeanMetric` has no direction, and may be given a value for each batch."""
    return type(metric).__module__.startswith("torchmetrics.") and metric.higher_is_better is not None


class ScoringRecorder(Callback):
    """Records the batches and the torchmetrics objects of a validation or a test.

    `feeds` says that our feed makes the batches. `has_dataset` says that a dataset identifies the rows. Without one, a
    checksum of the batches does.
    """

    def __init__(self, counting: EveryRowOnce, *, feeds: bool, has_dataset: bool) -> None:
        self.counting, self.feeds, self.has_dataset = counting, feeds, has_dataset
        self.batches: Batches | None = None
        self._objects: dict[str, Metric] = {}
        self._sizes: list[int] = []
        self._checksum = hashlib.sha256()

    def directions(self, trainer: Trainer) -> Directions:
        """The directions of the torchmetrics objects that have been logged so far."""
        self._objects |= logged_values.logged_objects(trainer)
        known = {name: one.higher_is_better for name, one in self._objects.items() if one.higher_is_better is not None}
        return {name: {"torchmetrics": "max" if higher else "min"} for name, higher in known.items()}

    def scoring(self, trainer: Trainer, metrics: Iterable[str]) -> Scoring:
        directions = self.directions(trainer)
        exact = [name for name in metrics if name in self._objects and _is_batch_independent(self._objects[name])]
        return Scoring(self.batches, directions, exact)

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        self._sizes, self._checksum = [], hashlib.sha256()

    def _batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int, *args: Any) -> None:
        rows = 0
        if self.counting.rows_in:
            rows = self.counting.rows_in(index)
        else:
            # The rows of a batch without tensors cannot be counted, which is no reason to end a training.
            with suppress(Exception):
                rows = extract_batch_size(batch)
        if rows:
            self._sizes.append(rows)
        if not self.has_dataset:
            apply_to_collection(batch, torch.Tensor, self._add_to_checksum, allow_frozen=True)

    def _add_to_checksum(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and not tensor.is_nested:
            self._checksum.update(shards.whole_result(tensor).flatten().contiguous().view(torch.uint8).numpy().data)
        return tensor

    def _end(self, trainer: Trainer, module: LightningModule) -> None:
        self._objects |= logged_values.logged_objects(trainer)
        own = sum(self._sizes), len(self._sizes), max(self._sizes, default=0), self._checksum.hexdigest()
        ranks = control.gather("describing the batches", own)
        # The hosts of one mesh all hold the same global batches.
        rows, counts, sizes, checksums = zip(*(ranks[:1] if process.current().spans_hosts else ranks), strict=True)
        self.batches = Batches(
            rows=sum(rows),
            count=sum(counts),
            size=max(sizes),
            workers=len(rows),
            sharing=self._sharing() if len(rows) > 1 else None,
            checksum=None if self.has_dataset else digest(checksums),
        )

    def _sharing(self) -> str:
        if self.feeds:
            return "a stretch of rows each"
        return "batches in turn" if self.counting.rows_in else "as the loader divides them"

    on_validation_start = on_test_start = _start  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = _batch_start  # type: ignore[assignment]
    on_validation_end = on_test_end = _end  # type: ignore[assignment]
