"""Where an attempt starts: the run's own latest checkpoint, else `resume_from`, else `warm_start`, else nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DamagedCheckpointError, name_some
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.store.models.runs import Run
from airflow_provider_rayxla.usercode.checkpoint_files import read_checkpoint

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
    return (
        node_cache.made_once("checkpoints", name, lambda folder: checkpoint.download(folder / "model.ckpt"))
        / "model.ckpt"
    )


def choose(run: Run, spec: TrainSpec, job_id: str, say: Say) -> Start:
    storage, resume_from = run.store.storage, spec.resume_from
    damaged: set[str] = set()
    for checkpoint in run.checkpoints():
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

    def __init__(self, uri: str) -> None:
        super().__init__()
        self.uri = uri
        self.step: int | None = None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        content = read_checkpoint(Path(path), self.uri)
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


def warm_start(model: LightningModule, weights: dict[str, Any], uri: str, say: Say) -> None:
    """Load the weights that fit, and name the others."""
    own = model.state_dict()
    reshaped = [
        f"{name} {tuple(weights[name].shape)} -> {tuple(own[name].shape)}"
        for name in own
        if name in weights and getattr(weights[name], "shape", None) != getattr(own[name], "shape", None)
    ]
    fitting = {
        n: w for n, w in weights.items() if n in own and getattr(w, "shape", None) == getattr(own[n], "shape", None)
    }
    if not fitting:
        raise ConfigurationError(
            f"No weight of warm_start {uri} fits the model. "
            f"It has {name_some(weights, 3)}; the model has {name_some(own, 3)}."
        )
    model.load_state_dict(fitting, strict=False)
    say(f"Warm start from {uri}: loaded {len(fitting)} of the model's {len(own)} tensors.")
    for what, names in (
        ("Of another shape, so left as initialized", reshaped),
        ("Not in the checkpoint, so left as initialized", [name for name in own if name not in weights]),
        ("Not in the model, so ignored", [name for name in weights if name not in own]),
    ):
        if names:
            say(f"{what}: {name_some(names, 50)}.")
