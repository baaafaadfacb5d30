"""The files of the user's own `ModelCheckpoint`s: keeping them over a resume, and copying them to other nodes."""

import os
import shutil
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO

from airflow_provider_rayxla.checkpoints.restoring import ForwardingCheckpointIO
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.store.backends.base import file_sha256
from airflow_provider_rayxla.upstream.lightning import trainers, user_objects

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_PIECE_BYTES = 64 << 20


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return trainers.callbacks_of(trainer, ModelCheckpoint)


def monitored(trainer: Trainer) -> tuple[str, str] | None:
    """The metric and mode by which the user ranks checkpoints. "step" and "epoch" only keep the latest, so do not
    count.
    """
    ranked = (one for one in _savers(trainer) if one.monitor not in (None, "step", "epoch"))
    return next(((str(one.monitor), one.mode) for one in ranked), None)


def folders(trainer: Trainer) -> list[str]:
    """The folders whose files are restored on a resume, though under other paths."""
    return [str(Path(trainer.default_root_dir).absolute()), str(Path.cwd())]


def folders_left_on_the_node(trainer: Trainer) -> list[str]:
    own = (str(saver.dirpath) for saver in _savers(trainer) if saver.dirpath and "://" not in str(saver.dirpath))
    kept = [Path(folder).resolve() for folder in folders(trainer)]
    return [folder for folder in own if not any(map(Path(folder).resolve().is_relative_to, kept))]


def _fetch(path: str, into: str, moves: list[tuple[str, str]]) -> None:
    old = Path(path)
    places = [Path(new, old.relative_to(was)) for was, new in moves if old.is_relative_to(was)]
    found = next((place for place in (*places, old) if place.is_file()), None)
    if found and not Path(into).exists():
        Path(into).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(found, into)


def follow_folders(trainer: Trainer, checkpoint: Json, old_folders: list[str]) -> None:
    """Change the paths in each ModelCheckpoint's saved state to this attempt's folder, and copy the files there.

    The callback forgets its best score if its folder has changed. That happens on every resume, because each attempt
    has its own working folder, and the user may also name folders by the time of day.
    """
    for saver in _savers(trainer):
        state = checkpoint.get("callbacks", {}).get(saver.state_key)
        old, new = str((state or {}).get("dirpath") or ""), str(saver.dirpath or "")
        if not old or not new or "://" in old + new:
            continue
        paths = {path for path in (*map(state.get, _PATHS), *state["best_k_models"]) if path.startswith(old)}
        moved = {path: new + path.removeprefix(old) for path in paths}
        if trainer.is_global_zero:
            for path in paths:
                _fetch(path, moved[path], list(zip(old_folders, folders(trainer), strict=False)))
        state.update({name: moved.get(state[name], state[name]) for name in _PATHS}, dirpath=saver.dirpath)
        state["best_k_models"] = {moved.get(path, path): score for path, score in state["best_k_models"].items()}


class Retention(ForwardingCheckpointIO):
    """Delays removing a ModelCheckpoint's file while the run may still resume from a checkpoint that refers to it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.strategy.checkpoint_io)
        self.trainer = trainer
        self._needed: dict[int, set[str]] = {}
        self._waiting: set[str] = set()
        self._lock = threading.Lock()

    def remove_checkpoint(self, path: Any) -> None:
        with self._lock:
            self._waiting.add(str(path))
        self.published(0)

    def _in_use(self) -> set[str]:
        return {path for one in _savers(self.trainer) for path in (one.best_model_path, *list(one.best_k_models))}

    def saving(self) -> None:
        with self._lock:
            self._needed[self.trainer.global_step] = self._in_use()

    def published(self, step: float) -> None:
        with self._lock:
            self._needed = {at: paths for at, paths in self._needed.items() if at >= step}
            # A file that was to be removed may since have been written again under the same name.
            self._waiting -= self._in_use()
            for path in self._waiting.difference(*self._needed.values()):
                self._waiting.remove(path)
                self.inner.remove_checkpoint(path)


def on_every_node(path: Any, artifacts: Artifacts) -> Any:
    """Copy rank 0's file to every node, and return its path on this one. All ranks must call this together."""
    workers = process.current().group.workers
    if len({worker.node_rank for worker in workers}) == 1:
        return path
    source = Path(str(path)).absolute()
    facts = (
        (source, artifacts.workspace, file_sha256(source)) if process.current().rank == 0 and source.is_file() else None
    )
    if (facts := control.broadcast("sharing a checkpoint's file", facts)) is None:
        return path
    source, workspace, checksum = facts
    target = artifacts.workspace / source.relative_to(workspace) if source.is_relative_to(workspace) else source
    lacks = (
        artifacts.copies and process.current().rank != 0 and not (target.is_file() and file_sha256(target) == checksum)
    )
    if any(control.gather("asking for a checkpoint's file", lacks)):
        with artifacts.ignoring():
            _send(source, target if lacks else None)
        control.gather("receiving a checkpoint's file", None)
    return str(target)


def _send(source: Path, target: Path | None) -> None:
    sends = process.current().rank == 0
    size = control.broadcast("the size of a file", source.stat().st_size if sends else 0)
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") if sends else Path(target or os.devnull).open("wb") as file:
        for start in range(0, size, _PIECE_BYTES):
            piece = torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8)
            if sends:
                file.readinto(piece.numpy().data)
            dist.broadcast(piece, src=0, group=control.group())
            if not sends:
                file.write(piece.numpy().data)


class SharingCheckpointIO(ForwardingCheckpointIO):
    """Copies a file from rank 0's node to the others before it is loaded, as by `trainer.test(ckpt_path="best")`."""

    def __init__(self, inner: CheckpointIO, artifacts: Artifacts) -> None:
        super().__init__(inner)
        self.artifacts = artifacts

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        return super().load_checkpoint(on_every_node(path, self.artifacts), *args, **kwargs)


def share_after_fit(trainer: Trainer, artifacts: Artifacts) -> None:
    """Copy the best and last files, and any that the script saves later, to every node. Any rank may load them."""
    for saver in _savers(trainer):
        for name in ("best_model_path", "last_model_path"):
            setattr(saver, name, on_every_node(getattr(saver, name), artifacts))
    user_objects.after_save_checkpoint(trainer, lambda path: on_every_node(path, artifacts))
