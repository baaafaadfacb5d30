"""Finding the root cause among the errors that Ray wraps around it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_rayxla.protocol import errors
from airflow_provider_rayxla.usercode.building import as_typed

# NCCL raises the same class for a fault of this node, such as a full /dev/shm. Only its words tell them apart.
_PEER_GONE = re.compile(
    r"gloo[/.].*(transport|tcp)|Connection (closed|reset) by peer.*gloo|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|NCCL.*Connection (closed|reset|refused)",
    re.I | re.S,
)
# The words of Ray's own memory monitor. Its report of any other death merely lists memory among the possible causes.
_MEMORY = re.compile(r"running (low on|out of) memory")
_LOST = ("RayActorError", "WorkerCrashedError", "NodeDiedError", "ObjectLostError", "WorkerHealthCheckFailedError")


def is_peer_gone(error: BaseException) -> bool:
    """Whether a collective failed because another rank died. That death is then the root cause."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    lost_the_store = bool(kinds & {"DistNetworkError", "DistStoreError"})
    return lost_the_store or ("RuntimeError" in kinds and bool(_PEER_GONE.search(str(error))))


@contextmanager
def typed(where: str) -> Iterator[None]:
    """In a Ray task, turn any error into a `RayXLAError` before Ray wraps it and shortens its traceback."""
    try:
        yield
    except Exception as error:
        raise as_typed(error, where) from None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        inner = getattr(error, "cause", None) or getattr(error, "health_check_failure", None) or error.__cause__
        error = inner if isinstance(inner, BaseException) else None


def _death(error: BaseException, rank: int | None) -> errors.RayXLAError | None:
    for inner in reversed(list(_chain(error))):
        kinds, text = {kind.__name__ for kind in type(inner).__mro__}, str(inner)
        if "RayError" in kinds and ("OutOfMemoryError" in kinds or _MEMORY.search(text)):
            advice = "Lower global_batch_size or the workers per node, or ask for 'memory' in resources_per_worker."
            return errors.OutOfMemoryError(
                f"A worker was killed for memory. {advice}", rank=rank, traceback=text[:3000]
            )
        if kinds.intersection(_LOST):
            message = "A worker died. Its node was lost, or it crashed or was killed, as the kernel does for memory."
            return errors.WorkerLostError(message, rank=rank, traceback=text[:3000])
    return None


def root_cause(error: BaseException) -> errors.RayXLAError:
    failures = getattr(error, "worker_failures", None) or {None: error}
    for rank, failure in failures.items():
        own = [inner for inner in _chain(failure) if isinstance(inner, errors.RayXLAError)]
        if own:
            return own[-1]
        if death := _death(failure, rank):
            return death
    rank, failure = next(iter(failures.items()))
    if is_peer_gone(failure):
        return errors.WorkerLostError("A worker lost its connection to the others.", rank=rank, traceback=str(failure))
    return as_typed(failure, rank=rank)
