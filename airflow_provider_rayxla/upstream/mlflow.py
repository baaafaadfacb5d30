"""A tracking store for MLflow's client that writes to a folder, so that the client needs no server."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import entities
from mlflow.store.tracking.abstract_store import AbstractStore
from mlflow.tracking._model_registry import utils as registries
from mlflow.tracking._tracking_service import utils as stores

from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.tracking import FILES, Call, Point, as_value

_SCHEME, _EXPERIMENT_ID = "rayxla", "0"
_SERVERS = ("http", "https", "databricks", "databricks-uc", "uc", "postgresql", "mysql", "mssql")


def _unavailable(*args: Any, **kwargs: Any) -> Any:
    raise ConfigurationError(
        "With mlflow_conn_id, and in `rayxla run`, MLflow's client can log only metrics, parameters, tags and files. "
        "A promotion registers the model."
    )


# A store in which all that MLflow requires of one is refused.
_Refusing: Any = type(
    "_Refusing",
    (AbstractStore,),
    dict.fromkeys([*AbstractStore.__abstractmethods__, "create_logged_model", "search_runs"], _unavailable),
)


class RecordingStore(_Refusing):  # type: ignore[misc]
    """It has one experiment with one run. `is_known(name)` says that a metric reaches MLflow by another way."""

    def __init__(self, log: Path, run_id: str, is_known: Callable[[str], bool]) -> None:
        super().__init__()
        self._log, self._run_id, self._is_known = log, run_id, is_known

    def register(self, *, for_every_server: bool) -> str:
        """Returns the tracking URI under which the client finds this store."""
        for scheme in (_SCHEME, *(_SERVERS if for_every_server else ())):
            stores._tracking_store_registry.register(scheme, lambda store_uri, artifact_uri=None: self)
        for scheme in _SERVERS if for_every_server else ():
            registries._get_store_registry().register(scheme, _unavailable)
        # The client remembers where a run's files go, and an earlier attempt had another folder.
        stores._artifact_repos_cache.pop(self._run_id, None)
        return f"{_SCHEME}://{self._log.parent}"

    def get_experiment(self, experiment_id: str) -> Any:
        return entities.Experiment(_EXPERIMENT_ID, "rayxla", str(self._log.parent), "active")

    get_experiment_by_name = get_experiment

    def get_run(self, run_id: str) -> Any:
        files = (self._log.parent / FILES).as_uri()
        info = entities.RunInfo(self._run_id, _EXPERIMENT_ID, "", "RUNNING", 0, None, "active", artifact_uri=files)
        return entities.Run(info, entities.RunData())

    def create_run(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_run(self._run_id)

    def update_run_info(self, *args: Any, **kwargs: Any) -> Any:
        """The run ends as its task does."""
        return self.get_run(self._run_id).info

    def log_batch(self, run_id: str, metrics: Iterable[Any], params: Iterable[Any], tags: Iterable[Any]) -> None:
        points = [
            Point(m.key, as_value(float(m.value)), int(m.step), m.timestamp)
            for m in metrics
            if not self._is_known(m.key)
        ]
        self.record(Call(points, *({one.key: str(one.value) for one in texts} for texts in (params, tags))))

    def record(self, call: Call) -> None:
        if call != Call():
            # The client may keep this store for longer than its folder lives.
            with suppress(FileNotFoundError), self._log.open("a") as file:
                file.write(f"{json.dumps(to_json(call))}\n")
