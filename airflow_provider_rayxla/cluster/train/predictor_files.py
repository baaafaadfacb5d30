"""The last step of a training with a predictor class: keeping the run's files for it, and trying it on a few rows."""

import tempfile
from pathlib import Path

import torch.distributed

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.models.user_predictor import UserPredictor
from airflow_provider_rayxla.protocol.model import ObjectArgument, PredictorRecord
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import object_arguments
from airflow_provider_rayxla.store.datasets import shard_files
from airflow_provider_rayxla.upstream.patching import replaced
from airflow_provider_rayxla.usercode import building


def _kept_artifacts(attempt: Attempt) -> ObjectArgument | None:
    """A copy of the artifacts that is named by its content, since a later attempt may change them."""
    storage, uri = attempt.store.storage, f"{attempt.run.artifacts_uri}/"
    if not (entries := object_arguments.list_files(storage, uri)):
        return None
    with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
        checksum = object_arguments.fetch(storage, uri, Path(folder), entries)
        copy_uri = object_arguments.upload(attempt.store, Path(folder), "artifacts")
    size = sum(entry.size for entry in entries.values())
    return {"uri": copy_uri, "size": size, "version": checksum, "sha256": checksum}


def publish(attempt: Attempt, reference: str, result: TrainResult, workspace: Path) -> None:
    """Rank 0 calls this once the artifacts are in the store. A class that cannot be built fails the task."""
    attempt.link.update(phase="trying the predictor")
    storage, dataset = attempt.store.storage, attempt.dataset
    building.resolve(reference, "predictor")
    used = attempt.dependencies(workspace, [reference.partition(":")[0]])
    record = PredictorRecord(reference, attempt.payload.job.code_uri, _kept_artifacts(attempt), used)
    files = [uri for split in ("val", "train") if dataset and split in dataset.splits for uri in dataset.files(split)]
    rows = shard_files.decode(storage.read(files[0])) if files else None
    # The other ranks have left, so a library must not wait for them.
    with replaced(torch.distributed, "is_initialized", lambda: False):
        for uri in dict.fromkeys((result.checkpoint_uri, result.last_checkpoint_uri)):
            attempt.link.tick()
            predictor = UserPredictor(checkpoint := Checkpoint.open(storage, uri), record)
            predictors.publish(checkpoint, record, predictor.prove(rows) if rows else None)
