"""The patches for Lightning's loggers of MLflow and W&B. A script builds its loggers itself, so classes are patched."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.tracking import Call
from airflow_provider_rayxla.upstream.patching import replaced

_LOGGER_TAG = "rayxla.logger"


def uploads_checkpoints(loggers: Iterable[Any]) -> bool:
    """Whether one of them has `log_model`, for which it needs a `ModelCheckpoint`."""
    return any(getattr(logger, "_log_model", False) for logger in loggers)


def _initializing(
    package: str, name: str, initialize: Callable[[Any, Callable[..., None], Json], None]
) -> AbstractContextManager[None]:
    """Within the block, `initialize` gets each new logger of that class, its original `__init__` and its arguments."""
    kind = getattr(import_module(f"{package}.loggers"), name)
    original = kind.__init__
    names = list(inspect.signature(original).parameters)[1:]

    # LightningCLI builds its options from the signature, which `wraps` keeps.
    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, partial(original, self), {**dict(zip(names, args, strict=False)), **kwargs})

    return replaced(kind, "__init__", init)


@contextmanager
def mlflow_recorded(log: Path, run_id: str, packages: Iterable[str] = ("lightning.pytorch",)) -> Iterator[None]:
    """Within the block an `MLFlowLogger` writes to `log`, and its files beside it, whatever server it names."""
    with ExitStack() as undo:

        @cache
        def store() -> Any:
            import mlflow

            from airflow_provider_rayxla.upstream.mlflow import RecordingStore

            # A logger makes its own URI that of the whole process.
            undo.callback(mlflow.set_tracking_uri, mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None)
            made = RecordingStore(log, run_id)
            made.tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
            undo.callback(made.flush_async_logging)
            return made

        def initialize(logger: Any, init: Callable[..., None], given: Json) -> None:
            recording = store()
            recording.tracking_uri = given.get("tracking_uri") or recording.tracking_uri
            recording.own_ids.add(given.get("run_id"))
            init(**{**given, "tracking_uri": recording.register(), "run_id": run_id})
            name = {"mlflow.runName": given["run_name"]} if given.get("run_name") else {}
            tags = {**(given.get("tags") or {}), **name}
            recording.record(Call(tags={key: str(value) for key, value in tags.items()}))

        for package in packages:
            undo.enter_context(_initializing(package, "MLFlowLogger", initialize))
        yield


def _log_batch(
    client: Any, known: set[str], run_id: str, metrics: Any = (), params: Any = (), *more: Any, **named: Any
) -> Any:
    """MLflow refuses another value for a parameter, and the text of an object has its address."""
    return type(client).log_batch(
        client, run_id, metrics, [one for one in params if one.key not in known], *more, **named
    )


def _find_or_create(client: Any, key: str, experiment_id: str, tags: Json | None = None, **more: Any) -> Any:
    # Only the logger's own run is continued, not others that the user's code makes with its client.
    del client.create_run
    for earlier in client.search_runs([experiment_id], f"tags.`{_LOGGER_TAG}` = '{key}'"):
        client.update_run(earlier.info.run_id, status="RUNNING")
        client.log_batch = partial(_log_batch, client, set(earlier.data.params))
        return earlier
    return client.create_run(experiment_id, tags={**(tags or {}), _LOGGER_TAG: key}, **more)


def mlflow_continued(run_name: str) -> AbstractContextManager[None]:
    """Within the block, each `MLFlowLogger` continues the run that it made in an earlier attempt at `run_name`."""
    numbers = count()

    def initialize(logger: Any, init: Callable[..., None], given: Json) -> None:
        init(**given)
        if not given.get("run_id"):
            client = logger._mlflow_client
            client.create_run = partial(_find_or_create, client, digest([run_name, next(numbers)]))

    return _initializing("lightning.pytorch", "MLFlowLogger", initialize)


@contextmanager
def wandb_continued(run_name: str) -> Iterator[None]:
    """Within the block, a `WandbLogger` without an id gets one that is the same in each attempt at `run_name`."""
    numbers, status = count(), 1

    def initialize(logger: Any, init: Callable[..., None], given: Json) -> None:
        has_id = given.get("id") or given.get("version") or os.environ.get("WANDB_RUN_ID")
        init(**given if has_id else {**given, "id": digest([run_name, next(numbers)])[:12]})

    try:
        with _initializing("lightning.pytorch", "WandbLogger", initialize):
            yield
        status = 0
    finally:
        # W&B sends the rest of a run when the process exits, but Ray kills its workers.
        if run := getattr(sys.modules.get("wandb"), "run", None):
            run.finish(status)
