"""Rank 0's background thread, which writes checkpoints to the store and removes those that are no longer kept."""

import queue
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import DivergedError, StoreError
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.models import runs
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.store.models.runs import Run

_UPLOAD_PAUSES = (1, 2, 5, 10, 20, 40, 60, 60, 60, 60)
# XCom learns of a new best checkpoint a little late. The old one must outlast that, in case the task is marked done.
_GRACE_SECONDS = 45
_LINGER_SECONDS = 30


@dataclass(frozen=True)
class Pending:
    content: Json
    parameters: list[str]
    step: int
    epoch: int
    epoch_end: bool
    resumable: bool
    finished: bool
    metrics: dict[str, float | None]


class Publisher:
    """One checkpoint is written while at most one more waits, so a slow store slows training but never fills memory."""

    def __init__(
        self,
        run: Run,
        attempt: int,
        spec: TrainSpec,
        provenance: CheckpointMetadata,
        ledger: list[Saved],
        before_upload: Callable[[], None],
        on_published: Callable[[list[Saved]], None],
        on_error: Callable[[BaseException], Any],
    ) -> None:
        self.run, self.attempt, self.spec, self.provenance, self.ledger = run, attempt, spec, provenance, ledger
        self._before_upload, self._on_published, self._on_error = before_upload, on_published, on_error
        self._queue: queue.Queue[Pending] = queue.Queue(1)
        self._dropped: list[tuple[float, Saved]] = []
        self._count = 0
        self._error: BaseException | None = None
        threading.Thread(target=self._work, daemon=True, name="rayxla-checkpoints").start()

    def submit(self, pending: Pending) -> None:
        self._raise_if_failed()
        self._queue.put(pending)

    def close(self) -> None:
        self._queue.join()
        self._raise_if_failed()
        self._remove_dropped(0)

    def linger(self) -> None:
        """After a failure: a checkpoint that is on its way saves the next try those steps."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._queue.unfinished_tasks and self._error is None and time.monotonic() < deadline:
            time.sleep(0.05)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def _work(self) -> None:
        while True:
            try:
                pending = self._queue.get()
                if self._error is None:
                    self._publish(pending)
            except BaseException as error:
                self._error = error
                self._on_error(error)
            finally:
                pending = None  # type: ignore[assignment]
                self._queue.task_done()

    def _publish(self, pending: Pending) -> None:
        weights = pending.content["state_dict"]
        for name in pending.parameters:
            if name in weights and not torch.isfinite(weights[name]).all():
                raise DivergedError(
                    f"Training diverged: {name} is not finite at step {pending.step}, and was not saved. "
                    "Lower the learning rate, clip the gradients, or look for NaN in the data."
                )
        self._count += 1
        uri = self.run.checkpoint_uri(self.attempt, self._count, pending.step)
        score = pending.metrics.get(self.spec.monitor) if self.spec.monitor else None
        ledger = [*self.ledger, Saved(uri, pending.step, pending.epoch, score, pending.epoch_end, pending.resumable)]
        kept = runs.to_keep(ledger, self.spec.keep_checkpoints, self.spec.metric_mode)
        metadata = replace(
            self.provenance,
            metrics=pending.metrics,
            step=pending.step,
            epoch=pending.epoch,
            epoch_end=pending.epoch_end,
            resumable=pending.resumable,
            finished=pending.finished,
            created_at=time.time(),
            ledger=kept,
        )
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
            torch.save(pending.content, Path(folder, "model.ckpt"))
            pending.content.clear()
            self._upload(Path(folder, "model.ckpt"), uri, metadata)
        self.ledger = kept
        self._dropped += [(time.monotonic(), saved) for saved in ledger if saved not in kept]
        self._on_published(kept)
        self._remove_dropped(_GRACE_SECONDS)

    def _upload(self, path: Path, uri: str, metadata: CheckpointMetadata) -> None:
        for pause in (*_UPLOAD_PAUSES, None):
            try:
                self.run.check_current(self.attempt)
                self._before_upload()
                Checkpoint.publish(self.run.store, path, uri, metadata)
                return
            except StoreError as error:
                if pause is None or not error.retryable:
                    raise
                time.sleep(pause)

    def _remove_dropped(self, age: float) -> None:
        due = [entry for entry in self._dropped if time.monotonic() - entry[0] >= age]
        # A checkpoint that could not be removed costs space, which is no reason to end a run.
        with suppress(StoreError):
            if due:
                # A later attempt may have resumed from one of these.
                self.run.check_current(self.attempt)
                self.run.remove([saved for _, saved in due])
                self._dropped = [entry for entry in self._dropped if entry not in due]
