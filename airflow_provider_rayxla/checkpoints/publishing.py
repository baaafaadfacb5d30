"""Uploading checkpoints in a background thread, and removing those that the run does not keep.

The order is shards, then the Lightning file, then the metadata, which makes the checkpoint visible.
"""

import queue
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from airflow_provider_rayxla.checkpoints import pickled_objects, proofs, runs
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint, shard_uri
from airflow_provider_rayxla.checkpoints.reading import SHARDS, differs_from_stock
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.distributed.process import COLLECTIVE_TIMEOUT
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import DivergedError, StoreError
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.backends.base import file_sha256

if TYPE_CHECKING:
    from airflow_provider_rayxla.checkpoints.shard_writing import Staged

_UPLOAD_PAUSES = (1, 2, 5, 10, 20, 40, 60, 60, 60, 60)
# A checkpoint that is no longer kept is removed only after this delay. XCom learns of a new best checkpoint a little
# late, and if someone marks the task as done meanwhile, the one that XCom names must still exist.
_GRACE_SECONDS = 45
_WAIT_AFTER_FAILURE_SECONDS = 30


@dataclass(frozen=True)
class Pending:
    """A checkpoint in host memory that waits for its upload. `parameters` names the weights that must be finite."""

    content: Json
    parameters: list[str]
    step: int
    epoch: int
    epoch_end: bool
    resumable: bool
    finished: bool
    metrics: dict[str, float | None]
    # This worker's shard files, if the checkpoint is sharded.
    staged: "Staged | None" = None
    # It is passed with each checkpoint, because it may be known only once the model has logged the monitored metric.
    metric_mode: str | None = None
    scoring: Scoring | None = None


def _retried(upload: Callable[[], None]) -> None:
    for pause in (*_UPLOAD_PAUSES, None):
        try:
            upload()
            return
        except StoreError as error:
            if pause is None or not error.retryable:
                raise
            time.sleep(pause)


class Publisher:
    """Uploads one checkpoint while at most one more waits, so a slow store slows training but never fills memory."""

    def __init__(
        self,
        run: Run,
        attempt: int,
        spec: TrainSpec,
        provenance: Callable[[], CheckpointMetadata],
        ledger: list[Saved],
        before_upload: Callable[[], None],
        on_published: Callable[[list[Saved]], None],
        on_error: Callable[[BaseException], Any],
        shards: "ShardUploads | None" = None,
    ) -> None:
        self._shards = shards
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

    def wait_after_failure(self) -> None:
        """Give the current upload some time to finish, so that the next attempt need not repeat those steps."""
        deadline = time.monotonic() + _WAIT_AFTER_FAILURE_SECONDS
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
        self._count += 1
        uri = self.run.checkpoint_uri(self.attempt, self._count, pending.step, sharded=self._shards is not None)
        checksums: dict[str, str] = {}
        not_finite: list[str] = []
        size = 0
        if self._shards:
            assert pending.staged is not None
            checksums, size, not_finite = self._shards.send(pending.staged, uri)
            if not self._shards.is_rank_zero:
                return
        weights = pending.content["state_dict"]
        unsharded = (name for name in pending.parameters if isinstance(weights.get(name), torch.Tensor))
        for name in (*not_finite, *(name for name in unsharded if not torch.isfinite(weights[name]).all())):
            raise DivergedError(
                f"Training diverged: {name} is not finite at step {pending.step}, and was not saved. "
                "Lower the learning rate, clip the gradients, or look for NaN in the data."
            )
        if checksums:
            pending.content[SHARDS] = checksums
        objects: list[Json] = []
        pickled_objects.set_apart(pending.content, objects)
        if objects:
            pending.content[pickled_objects.KEY] = objects
        score = pending.metrics.get(self.spec.monitor) if self.spec.monitor else None
        ledger = [*self.ledger, Saved(uri, pending.step, pending.epoch, score, pending.epoch_end, pending.resumable)]
        kept = runs.to_keep(ledger, self.spec.keep_checkpoints, pending.metric_mode)
        metadata = replace(
            self.provenance(),
            metric_mode=pending.metric_mode,
            metrics=pending.metrics,
            scoring=pending.scoring,
            step=pending.step,
            epoch=pending.epoch,
            epoch_end=pending.epoch_end,
            resumable=pending.resumable,
            finished=pending.finished,
            created_at=time.time(),
            ledger=kept,
            shards=checksums,
            size=size,
            has_proof=proofs.KEY in pending.content,
            has_objects=differs_from_stock(pending.content),
        )
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
            torch.save(pending.content, Path(folder, "model.ckpt"))
            pending.content.clear()
            _retried(partial(self._upload, Path(folder, "model.ckpt"), uri, metadata))
        self.ledger = kept
        self._dropped += [(time.monotonic(), saved) for saved in ledger if saved not in kept]
        self._on_published(kept)
        self._remove_dropped(_GRACE_SECONDS)

    def _upload(self, path: Path, uri: str, metadata: CheckpointMetadata) -> None:
        self.run.check_current(self.attempt)
        self._before_upload()
        Checkpoint.publish(self.run.store, path, uri, metadata)

    def _remove_dropped(self, age: float) -> None:
        due = [entry for entry in self._dropped if time.monotonic() - entry[0] >= age]
        # A checkpoint that cannot be removed only costs space, so the run continues.
        with suppress(StoreError):
            if due:
                # If a later attempt has taken over, it may have resumed from one of these checkpoints.
                self.run.check_current(self.attempt)
                self.run.remove([saved for _, saved in due])
                self._dropped = [entry for entry in self._dropped if entry not in due]


class ShardUploads:
    """Uploads this worker's shards. All ranks must create it together.

    It has a process group of its own, because it runs in the background while training uses the other groups.
    """

    def __init__(self, run: Run, attempt: int) -> None:
        self.run, self.attempt, self.is_rank_zero = run, attempt, dist.get_rank() == 0
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._workers = dist.get_world_size()

    def _gather(self, own: Any) -> list[Any]:
        values: list[Any] = [None] * self._workers
        dist.all_gather_object(values, own, group=self._group)
        return values

    def _upload(self, path: Path, checkpoint_uri: str) -> None:
        self.run.check_current(self.attempt)
        self.run.store.storage.upload(path, shard_uri(checkpoint_uri, path.name))

    def send(self, staged: "Staged", checkpoint_uri: str) -> tuple[dict[str, str], int, list[str]]:
        """Upload the shards and wait for all ranks.

        Returns the checksums of all shards, their total size, and the names of the parameters that are not finite. If
        there are any such parameters, nothing is uploaded.
        """
        try:
            if not_finite := list(filter(None, self._gather(staged.not_finite()))):
                return {}, 0, not_finite
            own = [(path.name, file_sha256(path), path.stat().st_size) for path in staged.files()]
            for path in staged.files():
                _retried(partial(self._upload, path, checkpoint_uri))
        finally:
            staged.remove()
        files = [file for of_worker in self._gather(own) for file in of_worker]
        return {name: checksum for name, checksum, _ in files}, sum(size for *_, size in files), []
