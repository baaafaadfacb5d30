"""The error types, and the JSON form in which a Ray job passes an error to its task.

`retryable` says whether another try could end differently. A task skips its retries when it is false.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from airflow_provider_rayxla.protocol.codec import storable


class RayXLAError(Exception):
    """The base of every error of this package."""

    retryable: ClassVar[bool] = True
    # The seconds that a server asked us to wait before the next request, in its Retry-After header.
    retry_after: float = 0
    _types: ClassVar[dict[str, type[RayXLAError]]] = {}

    def __init__(self, message: str, *, rank: int | None = None, traceback: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.rank = rank
        self.traceback = traceback

    def __init_subclass__(cls) -> None:
        cls._types.setdefault(cls.__name__, cls)

    def __str__(self) -> str:
        text = self.message if self.rank is None else f"[rank {self.rank}] {self.message}"
        return f"{text}\n{self.traceback}" if self.traceback else text

    def to_json(self) -> dict[str, Any]:
        message, traceback = storable(self.message), storable(self.traceback)
        return {"type": type(self).__name__, "message": message, "rank": self.rank, "traceback": traceback}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> RayXLAError:
        kind = cls._types.get(data["type"], JobFailedError)
        return kind(data["message"], rank=data.get("rank"), traceback=data.get("traceback"))


class ConfigurationError(RayXLAError):
    """An argument, a connection or the cluster's set-up is wrong."""

    retryable = False


class AuthenticationError(ConfigurationError):
    """The cluster refused the token."""


class DataError(RayXLAError):
    """The data cannot be read or used as it is."""

    retryable = False


class ChangedModelError(DataError):
    """A trained model, its transform or its script's data is no longer what it was in training."""


class AnomalyError(DataError):
    """A new file differs from the files before it by more than those differ from each other."""


class SourceError(RayXLAError):
    """A source is missing, or changed while it was read. Data that is late may be there on the next try."""


class StoreError(RayXLAError):
    """The store did not answer, or an object in it is damaged."""


class StoreAccessError(StoreError):
    """The store refused the credentials, or its bucket does not exist."""

    retryable = False


class FormatError(RayXLAError):
    """A stored file is not what it should be."""

    retryable = False


class NewerFormatError(RayXLAError):
    """A stored file was written by a newer release."""

    retryable = False


class DamagedCheckpointError(StoreError):
    """A checkpoint's file is missing, or differs from what its metadata says."""


class ClusterUnreachableError(RayXLAError):
    """The dashboard gave no usable answer."""


class ClusterGoneError(RayXLAError):
    """The DAG run's cluster reached its `max_lifetime` or was removed. Only the create task can make another."""

    retryable = False


class JobFailedError(RayXLAError):
    """The job ended without a result."""


class UserCodeError(JobFailedError):
    """The user's model, transform or function raised."""


class WorkerLostError(JobFailedError):
    """A worker or its node died more often than `max_failures` allows."""


class OutOfMemoryError(WorkerLostError):
    """A process of the job was killed for its use of memory."""


class DiskFullError(JobFailedError):
    """A node has no room for temporary files or for its cache."""


class JobLostError(JobFailedError):
    """The cluster no longer knows the job, as after a restart of its head."""


class JobStoppedError(JobFailedError):
    """The job was stopped before it finished."""


class OrphanedError(JobFailedError):
    """The job ended itself because no task watched it for `orphan_timeout`."""


class DeadlineError(JobFailedError):
    """The task's `execution_timeout` passed."""


class StartupTimeoutError(JobFailedError):
    """The job did not get its resources, or the cluster did not answer, within `startup_timeout`."""


class StallError(JobFailedError):
    """The job made no progress for `stall_timeout`."""


class DivergedError(JobFailedError):
    """The loss or the weights stopped being finite."""

    retryable = False


class ReplicaError(JobFailedError):
    """The workers do not train one model: their gradients are not all-reduced, or the ranks are out of sync."""

    retryable = False


class MlflowError(RayXLAError):
    """The MLflow server gave no answer, or refused a request."""


class RejectedError(RayXLAError):
    """A candidate was not promoted. `comparisons` has the checks that were made of its metrics."""

    retryable = False
    comparisons: Sequence[Any] = ()


# The errors that mean that a request was refused. They are not retryable, but their cause can be temporary: a gateway,
# a token that was just rotated, or a failed look-up of a connection.
REFUSALS = (ConfigurationError, StoreAccessError)

# The advice for a script's model that cannot take the rows that it is given.
USE_A_PREDICTOR = (
    "A script's model gets the rows' columns as a dict of tensors. If the script makes its batches in another way, "
    'give the training task predictor="module:Class", which loads what the script saved and takes raw rows.'
)


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence that suggests similar names, with a leading space. It is empty if there are none."""
    near = difflib.get_close_matches(name, sorted(candidates), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def name_some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
