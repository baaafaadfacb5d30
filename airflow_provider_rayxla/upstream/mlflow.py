"""A tracking store for MLflow's client that writes to a folder, so that the client needs no server."""

import json
from collections.abc import Iterable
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
        "Here MLflow's client can log only metrics, parameters, tags and files, and only to the task's one run. That "
        "holds with mlflow_conn_id, in `rayxla run`, and while a script's model is loaded. A promotion registers the "
        "model."
    )


# A store in which all that MLflow requires of one is refused.
_Refusing: Any = type(
    "_Refusing",
    (AbstractStore,),
    dict.fromkeys([*AbstractStore.__abstractmethods__, "create_logged_model"], _unavailable),
)


class RecordingStore(_Refusing):  # type: ignore[misc]
    """It has one run. Other runs are read from the server at `tracking_uri`, if there is one."""

    def __init__(self, log: Path, run_id: str) -> None:
        super().__init__()
        self._log, self._run_id = log, run_id
        self.own_ids, self.tracking_uri = {run_id}, ""

    def register(self) -> str:
        """Returns the tracking URI under which the client finds this store."""
        stores._tracking_store_registry.register(_SCHEME, lambda store_uri, artifact_uri=None: self)
        # The client remembers where a run's files go, and an earlier attempt had another folder.
        stores._artifact_repos_cache.pop(self._run_id, None)
        return f"{_SCHEME}://{self._log.parent}"

    def replace_every_server(self) -> None:
        for scheme in _SERVERS:
            stores._tracking_store_registry.register(scheme, lambda store_uri, artifact_uri=None: self)
            registries._get_store_registry().register(scheme, _unavailable)

    @property
    def _server(self) -> Any:
        return stores._get_store(self.tracking_uri) if self.tracking_uri else _unavailable()

    def get_experiment(self, experiment_id: str) -> Any:
        return entities.Experiment(experiment_id, "rayxla", str(self._log.parent), "active")

    def get_experiment_by_name(self, name: str) -> Any:
        return self.get_experiment(_EXPERIMENT_ID)

    def get_run(self, run_id: str) -> Any:
        if run_id not in self.own_ids:
            return self._server.get_run(run_id)
        files = (self._log.parent / FILES).as_uri()
        info = entities.RunInfo(self._run_id, _EXPERIMENT_ID, "", "RUNNING", 0, None, "active", artifact_uri=files)
        return entities.Run(info, entities.RunData())

    def search_runs(self, *args: Any, **kwargs: Any) -> Any:
        return self._server.search_runs(*args, **kwargs)

    def get_metric_history(self, *args: Any, **kwargs: Any) -> Any:
        return self._server.get_metric_history(*args, **kwargs)

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Iterable[Any], run_name: str) -> Any:
        is_child = any(tag.key == "mlflow.parentRunId" for tag in tags or ())
        return _unavailable() if is_child else self.get_run(self._run_id)

    def update_run_info(self, run_id: str, run_status: Any, end_time: int, run_name: str | None) -> Any:
        """The run ends as its task does."""
        self.record(Call(tags={"mlflow.runName": run_name} if run_name else {}))
        return self.get_run(self._run_id).info

    def log_inputs(self, *args: Any, **kwargs: Any) -> None:
        """The run's input is the task's dataset."""

    def log_batch(self, run_id: str, metrics: Iterable[Any], params: Iterable[Any], tags: Iterable[Any]) -> None:
        points = [Point(one.key, as_value(float(one.value)), int(one.step), one.timestamp) for one in metrics]
        self.record(Call(points, *({one.key: str(one.value) for one in texts} for texts in (params, tags))))

    def record(self, call: Call) -> None:
        if call != Call():
            # The client may keep this store for longer than its folder lives.
            with suppress(FileNotFoundError), self._log.open("a") as file:
                file.write(f"{json.dumps(to_json(call))}\n")
