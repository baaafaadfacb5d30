"""Each worker's upload of its own shards, in the background."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from airflow_provider_rayxla.checkpoints.checkpoint import shard_uri
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.distributed.process import COLLECTIVE_TIMEOUT
from airflow_provider_rayxla.store.backends.base import file_sha256


class ShardUploads:
    """All workers make one together. It has a process group of its own, since training goes on using the others."""

    def __init__(self, run: Run, attempt: int) -> None:
        self.run, self.attempt, self.leads = run, attempt, dist.get_rank() == 0
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._workers = dist.get_world_size()

    def _gather(self, own: Any) -> list[Any]:
        values: list[Any] = [None] * self._workers
        dist.all_gather_object(values, own, group=self._group)
        return values

    def _upload(self, path: Path, checkpoint_uri: str) -> None:
        self.run.check_current(self.attempt)
        self.run.store.storage.upload(path, shard_uri(checkpoint_uri, path.name))

    def send(
        self, staged: Any, checkpoint_uri: str, retried: Callable[[Callable[[], None]], None]
    ) -> tuple[dict[str, str], int, list[str]]:
        """Once all workers' shards are in the store: their checksums, their size, and the parameters that diverged."""
        try:
            if not_finite := list(filter(None, self._gather(staged.not_finite()))):
                return {}, 0, not_finite
            own = [(path.name, file_sha256(path), path.stat().st_size) for path in staged.files()]
            for path in staged.files():
                retried(partial(self._upload, path, checkpoint_uri))
        finally:
            staged.remove()
        files = [file for of_worker in self._gather(own) for file in of_worker]
        return {name: checksum for name, checksum, _ in files}, sum(size for *_, size in files), []
