"""The patches for Lightning's loggers of MLflow and W&B. A script builds its loggers itself, so classes are patched."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.tracking import LOCAL_RUN, Call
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
def mlflow_recorded(
    log: Path, run_id: str, is_known: Callable[[str], bool], packages: Iterable[str] = ("lightning.pytorch",)
) -> Iterator[None]:
    """Within the block an `MLFlowLogger` writes to `log`, and its files beside it, whatever server it names.

    In `rayxla run`, so does any other use of MLflow's client.
    """
    is_local = LOCAL_RUN in os.environ
    with ExitStack() as undo:

        @cache
        def store() -> tuple[Any, str]:
            import mlflow

            from airflow_provider_rayxla.upstream.mlflow import RecordingStore

            # A logger makes its own URI that of the whole process.
            undo.callback(mlflow.set_tracking_uri, mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None)
            made = RecordingStore(log, run_id, is_known)
            undo.callback(made.flush_async_logging)
            return made, made.register(for_every_server=is_local)

        def initialize(logger: Any, init: Callable[..., None], given: Json) -> None:
            recording, uri = store() if find_spec("mlflow") else (None, None)
            init(**{**given, "tracking_uri": uri, "run_id": run_id})
            name = {"mlflow.runName": given["run_name"]} if given.get("run_name") else {}
            tags = {**(given.get("tags") or {}), **name}
            recording.record(Call(tags={key: str(value) for key, value in tags.items()}))  # type: ignore[union-attr]

        if is_local and find_spec("mlflow"):
            store()
        for package in packages:
            undo.enter_context(_initializing(package, "MLFlowLogger", initialize))
        yield


def mlflow_continued(run_name: str) -> AbstractContextManager[None]:
    """Within the block, each `MLFlowLogger` continues the run that it made in an earlier attempt at `run_name`."""
    numbers = count()

    def initialize(logger: Any, init: Callable[..., None], given: Json) -> None:
        init(**given)
        client, key = logger._mlflow_client, digest([run_name, next(numbers)])
        create = client.create_run

        def find_or_create(experiment_id: str, tags: Json | None = None, **more: Any) -> Any:
            # Only the logger's own run is continued, not others that the user's code makes with its client.
            del client.create_run
            for earlier in client.search_runs([experiment_id], f"tags.`{_LOGGER_TAG}` = '{key}'"):
                client.update_run(earlier.info.run_id, status="RUNNING")
                return earlier
            return create(experiment_id, tags={**(tags or {}), _LOGGER_TAG: key}, **more)

        if not given.get("run_id"):
            client.create_run = find_or_create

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
