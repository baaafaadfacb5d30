"""What the operators with an `mlflow_conn_id` share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.execution.xcom import MLFLOW_URL_KEY
from airflow_provider_rayxla.hooks.secret_names import airflow_secrets
from airflow_provider_rayxla.operators.store_base import UsesStore
from airflow_provider_rayxla.planning.arguments import Arguments, as_text
from airflow_provider_rayxla.protocol.tracking import FINISHED, RUNNING, TrackedRun

if TYPE_CHECKING:
    from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
    from airflow_provider_rayxla.store.models.aliases import Alias
    from airflow_provider_rayxla.store.root import Store
    from airflow_provider_rayxla.tracking.client import Client
    from airflow_provider_rayxla.tracking.runs import MlflowRun

_RECORDED_ARGUMENTS = ("model", "script", "model_kwargs", "trainer_kwargs", "global_batch_size", "seed", "warm_start")


def _run_of(client: Client, store: Store, checkpoint: Checkpoint) -> MlflowRun:
    """The run that trained a checkpoint, brought up to date. One that had no connection is described by its record."""
    from airflow_provider_rayxla.checkpoints.runs import Run
    from airflow_provider_rayxla.planning import facts
    from airflow_provider_rayxla.store.root import Store
    from airflow_provider_rayxla.tracking.runs import MlflowRun

    record, home = checkpoint.own_record(), Store.containing(store.storage, checkpoint.uri, "runs") or store
    run = Run(home, home.uri("runs", checkpoint.uri.rpartition("/runs/")[2].partition("/")[0]))
    arguments = facts.flattened({name: getattr(record, name) for name in _RECORDED_ARGUMENTS}, airflow_secrets())
    when, tracked = record.created_at, run.tracked()
    described = TrackedRun(record.airflow, record.job_id, arguments, record.dataset_uri, when, None, FINISHED, when)
    mirrored = MlflowRun(client, run, tracked or described)
    # A run whose description was pruned keeps the end that it has.
    if tracked or mirrored.info["status"] == RUNNING:
        mirrored.catch_up()
    return mirrored


class UsesMlflow(UsesStore):
    """Mirrors a task's work to an MLflow server.

    :param mlflow_conn_id: The connection to an [MLflow server](mlflow.md). A training's result then has
        `mlflow_run_id`.
    """

    mlflow_conn_id: str | None
    log: Any

    @property
    def mlflow(self) -> str | None:
        return Arguments(self).optional("mlflow_conn_id", as_text)

    def check_mlflow(self) -> None:
        """Refuse a connection that does not exist before any work is done. The server itself may be down."""
        from airflow_provider_rayxla.hooks.mlflow import mlflow_server

        if self.mlflow:
            mlflow_server(self.mlflow)

    @contextmanager
    def _client(self) -> Iterator[Client]:
        from airflow_provider_rayxla.hooks.mlflow import mlflow_server
        from airflow_provider_rayxla.tracking.client import Client

        with closing(Client(mlflow_server(self.mlflow or ""), self.open_store().storage)) as client:
            yield client

    def mirror_model(self, context: Any, checkpoint_uri: str, evaluation: Any = None) -> str | None:
        """Update the run of a checkpoint, and return its id. `evaluation` is the result of scoring it."""
        from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
        from airflow_provider_rayxla.execution.tracking import only_warning

        with only_warning(self.log), self._client() as client:
            checkpoint = Checkpoint.open(client.storage, checkpoint_uri)
            run = _run_of(client, self.open_store(), checkpoint)
            if evaluation:
                run.add_evaluation(checkpoint, evaluation)
            context["ti"].xcom_push(MLFLOW_URL_KEY, run.url)
            return run.id
        return None

    def mirror_alias(self, context: Any, alias: Alias) -> None:
        """Make MLflow's alias name what ours names now, even if another task moves ours meanwhile."""
        from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
        from airflow_provider_rayxla.tracking import registry

        with self._client() as client:
            mirrored = None
            while (entry := alias.current()) and entry.version != mirrored:
                if (version := registry.find_version(client, alias.model_name, entry.checkpoint_uri)) is None:
                    checkpoint = Checkpoint.open(client.storage, entry.checkpoint_uri)
                    run = _run_of(client, alias.store, checkpoint)
                    if entry.split:
                        run.add_evaluation(checkpoint, vars(entry))
                    version = registry.register(run, alias.model_name, checkpoint)
                context["ti"].xcom_push(MLFLOW_URL_KEY, registry.set_alias(client, alias, version))
                self.log.info("[rayxla] In MLflow, %s is version %s.", alias, version)
                mirrored = entry.version
