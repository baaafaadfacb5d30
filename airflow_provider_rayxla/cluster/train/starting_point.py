"""Where an attempt starts: the run's own latest checkpoint, else `resume_from`, else `warm_start`, else nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint_files import OPTIMIZERS, read_checkpoint
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.checkpoints.shard_files import ShardFiles
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DamagedCheckpointError
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage

Say = Callable[[str], None]


@dataclass(frozen=True)
class Start:
    """`own`: the checkpoint is this run's, and `ledger` lists what the run had kept by then."""

    uri: str | None = None
    metadata: CheckpointMetadata | None = None
    own: bool = False
    ledger: list[Saved] = field(default_factory=list)


def local_copy(checkpoint: Checkpoint, job_id: str) -> Path:
    """Downloaded once per node. Give its folder to `node_cache.release` when it has been read."""
    name = digest([checkpoint.uri, job_id])
    return node_cache.made_once("checkpoints", name, lambda to: checkpoint.fetch(to / "model.ckpt")) / "model.ckpt"


def agree(run: Run, spec: TrainSpec, job_id: str, say: Say) -> tuple[Start, ShardFiles]:
    """On all ranks. Rank 0 chooses, and each checks its own shards, which stay on its disk while in use."""
    place, damaged = process.current(), set[str]()
    while True:
        start = choose(run, spec, job_id, say, damaged) if place.rank == 0 else Start()
        start = control.broadcast("choosing where to start", start)
        files = ShardFiles(run.store.storage, start.uri or "", start.metadata.shards if start.metadata else {})
        problem = None
        try:
            for name in files.checksums:
                if int(name.partition("-")[0]) % place.world_size == place.rank:
                    files.path(name)
        except DamagedCheckpointError as error:
            problem = str(error)
        if not (problem := next(filter(None, control.gather("checking the shards", problem)), None)):
            return start, files
        if not start.own:
            raise DamagedCheckpointError(problem)
        say(f"WARNING: {problem} Falling back to the checkpoint before it.")
        damaged.add(files.uri)
        if place.rank == 0:
            node_cache.release(local_copy(Checkpoint(run.store.storage, files.uri, start.metadata), job_id).parent)


def choose(run: Run, spec: TrainSpec, job_id: str, say: Say, damaged: set[str]) -> Start:
    storage, resume_from = run.store.storage, spec.resume_from
    for checkpoint in run.checkpoints():
        if (checkpoint if isinstance(checkpoint, str) else checkpoint.uri) in damaged:
            continue
        try:
            if isinstance(checkpoint, str):
                raise DamagedCheckpointError(f"The metadata of {checkpoint} is damaged.")
            metadata = checkpoint.own_record()
            if not metadata.resumable:
                # The other kind is the one taken after `fit`, whose end is simply run again.
                if not metadata.epoch_end:
                    say(f"Passing over step {metadata.step}: this loader resumes only at an epoch's end.")
                continue
            local_copy(checkpoint, job_id)
        except DamagedCheckpointError as error:
            say(f"WARNING: {error} Falling back to the checkpoint before it.")
            damaged.add(checkpoint if isinstance(checkpoint, str) else checkpoint.uri)
            continue
        present = [saved for saved in metadata.ledger if saved.uri not in damaged and storage.stat(saved.uri)]
        return Start(checkpoint.uri, metadata, True, present)
    return Start(resume_from, Checkpoint.open(storage, resume_from).record) if resume_from else Start()


def ledger_for(storage: Storage, start: Start, monitor: str | None) -> list[Saved]:
    """The run's checkpoints, scored by today's `monitor`."""
    if start.metadata is None or start.metadata.monitor == monitor:
        return start.ledger
    metrics = (Checkpoint.open(storage, saved.uri).metadata.get("metrics", {}) for saved in start.ledger)
    return [replace(saved, score=own.get(monitor)) for saved, own in zip(start.ledger, metrics, strict=True)]


class SafeCheckpointIO(TorchCheckpointIO):
    """Reads any stock checkpoint without running what is pickled in it, and notes where it stood."""

    def __init__(self, uri: str, lazy: tuple[str, ...] = (OPTIMIZERS,)) -> None:
        super().__init__()
        self.uri, self.lazy = uri, lazy
        self.step: int | None = None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        content = read_checkpoint(Path(path), self.uri, lazy=self.lazy)
        if "optimizer_states" not in content:
            raise ConfigurationError(f"{self.uri} holds weights only, so it cannot be resumed. Pass it as warm_start.")
        self.step = int(content["global_step"])
        return content

    def serve(self, strategy: Any, path: Path) -> None:
        """Be the reader of `path`, which every node has. The user's own files stay with the user's plugin."""
        load = strategy.load_checkpoint

        def either(wanted: Any, **options: Any) -> Any:
            return self.load_checkpoint(path) if wanted == path else load(wanted, **options)

        strategy.load_checkpoint = either
