"""Whether a check's runs came out right. Each gives a sentence for the report, or raises."""

import math
import tempfile
from pathlib import Path

from torch import Tensor

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.reading import read_checkpoint
from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.errors import JobFailedError, ReplicaError
from airflow_provider_rayxla.store.backends.storage import Storage

_TOLERANCE = 1e-4
# An accelerator's collectives may add in another order in the first step of a process.
_RESUME_TOLERANCE = 1e-6


def stored_weight(storage: Storage, uri: str) -> Tensor:
    with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
        path = Checkpoint.open(storage, uri).fetch(Path(folder, "model.ckpt"))
        weight: Tensor = read_checkpoint(path, uri, storage)["state_dict"]["weight"]
        return weight.clone()


def _difference(one: Tensor, other: Tensor) -> float:
    return (one - other).abs().max().item() if one.shape == other.shape else math.inf


def of_weights(weight: Tensor, expected: Tensor) -> str:
    difference = _difference(weight, expected)
    if not difference <= _TOLERANCE:
        raise ReplicaError(f"The weights differ from a single process's by {difference:.1e}.")
    return f"Largest difference from a single process: {difference:.1e}."


def of_validation(metrics: Metrics, loss: float, rows: int) -> str:
    found, counted = metrics.get("val_loss"), metrics.get("val_rows")
    if counted != rows:
        raise ReplicaError(f"Validation counted {counted} rows, but there are {rows}.")
    if found is None or not math.isclose(found, loss, rel_tol=_TOLERANCE):
        raise ReplicaError(f"The validation loss is {found}, but a single process gets {loss}.")
    return f"Each of {rows} rows counted once, and the loss is a single process's."


def of_resume(step: int | None, weight: Tensor, expected: Tensor) -> str:
    if step is None:
        raise JobFailedError("The failed job left no checkpoint in the store, so the next one started over.")
    difference = _difference(weight, expected)
    if not difference <= _RESUME_TOLERANCE:
        raise ReplicaError(f"Resumed from step {step}, the weights differ from an unbroken run's by {difference:.1e}.")
    how = f"within {difference:.1e}" if difference else "bit for bit"
    return f"A new job went on from step {step} to an unbroken run's weights, {how}."
