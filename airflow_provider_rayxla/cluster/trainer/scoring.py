"""Recording how validation and testing measured the metrics: on which batches, and with which torchmetrics objects."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from airflow_provider_rayxla.cluster.trainer.evaluation_batches import checksum
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.scoring import Batches, Directions, Scoring
from airflow_provider_rayxla.upstream.lightning import evaluation_loop, logged_values


def _is_batch_independent(metric: Metric) -> bool:
    """True of torchmetrics' own scores. `MeanMetric` has no direction, and may be given a value for each batch."""
    return type(metric).__module__.startswith("torchmetrics.") and metric.higher_is_better is not None


class ScoringRecorder(Callback):
    """Records the batches and the torchmetrics objects of a validation or a test.

    `rows_in` says how many rows a batch of our feed has, which is also its weight in a mean. `has_dataset` says that a
    dataset identifies the rows. Without one, a checksum of the batches does.
    """

    def __init__(self, rows_in: Callable[[int], int] | None, *, has_dataset: bool) -> None:
        self.rows_in, self.has_dataset = rows_in, has_dataset
        self.batches: Batches | None = None
        self._objects: dict[str, Metric] = {}
        # The rows and the checksum of each batch, by the indexes of its loader and of itself.
        self._seen: dict[tuple[int, int], tuple[int, int | None]] = {}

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
        self._seen = {}

    def _batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        rows = 0
        if self.rows_in:
            rows = self.rows_in(index)
            evaluation_loop.set_batch_rows(trainer, rows)
        else:
            # The rows of a batch without tensors cannot be counted, which is no reason to end a training.
            with suppress(Exception):
                rows = extract_batch_size(batch)
        self._seen[dataloader_idx, index] = rows, None if self.has_dataset else checksum(batch)

    def _end(self, trainer: Trainer, module: LightningModule) -> None:
        self._objects |= logged_values.logged_objects(trainer)
        # A batch that several ranks have evaluated counts once.
        seen = {
            key: batch for own in control.gather("describing the batches", self._seen) for key, batch in own.items()
        }
        sizes = [rows for rows, _ in seen.values() if rows]
        checksums = None if self.has_dataset else digest([seen[key][1] for key in sorted(seen)])
        self.batches = Batches(sum(sizes), len(sizes), max(sizes, default=0), checksums)

    on_validation_start = on_test_start = _start  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = _batch_start  # type: ignore[assignment]
    on_validation_end = on_test_end = _end  # type: ignore[assignment]
