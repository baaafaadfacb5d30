"""One run of a DAG file in this process, through Airflow's `dag.test()`. Airflow's settings must be in place first."""

import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from airflow.dag_processing.dagbag import DagBag

from airflow_provider_rayxla.checkpoints import pins
from airflow_provider_rayxla.commands.overrides import Overrides
from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.operators import promote
from airflow_provider_rayxla.operators.base import BaseRayOperator
from airflow_provider_rayxla.operators.ray_cluster import RayClusterCreateOperator, RayClusterDeleteOperator
from airflow_provider_rayxla.operators.store_base import BaseStoreOperator
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError, did_you_mean
from airflow_provider_rayxla.sensors.job import RayJobSensor
from airflow_provider_rayxla.store.models.aliases import Alias, Version
from airflow_provider_rayxla.upstream.airflow import around_rendering, logging_to
from airflow_provider_rayxla.upstream.patching import replaced
from airflow_provider_rayxla.usercode.building import is_users

_OURS = (BaseRayOperator, BaseStoreOperator, RayJobSensor)
_CALLBACKS = ("on_execute_callback", "on_success_callback", "on_retry_callback", "on_skipped_callback")


def load(file: Path, dag_id: str | None) -> Any:
    """The file's DAG. As in a deployment, modules beside it can be imported."""
    sys.path += [str(file.parent), str(Path.cwd())]
    bag = DagBag(dag_folder=str(file), safe_mode=False)
    if bag.import_errors:
        raise ConfigurationError(f"{file.name} cannot be imported.", traceback="\n".join(bag.import_errors.values()))
    if dag_id is None and len(bag.dags) == 1:
        return next(iter(bag.dags.values()))
    if dag_id not in bag.dags:
        choose = f"It has {', '.join(sorted(bag.dags))}. Choose one with --dag-id." if bag.dags else "It defines none."
        raise ConfigurationError(f"Which DAG of {file.name}? {choose}{did_you_mean(dag_id or '', bag.dags)}")
    return bag.dags[dag_id]


def cluster_tasks(dag: Any) -> list[str]:
    """The tasks that would reach Kubernetes. The local Ray stands in for their clusters."""
    kinds = (RayClusterCreateOperator, RayClusterDeleteOperator)
    return [task.task_id for task in dag.tasks if issubclass(task.operator_class, kinds)]


def check_task_ids(dag: Any, task_ids: Sequence[str]) -> None:
    for task_id in task_ids:
        if task_id not in dag.task_dict:
            raise ConfigurationError(f"{dag.dag_id} has no task {task_id!r}.{did_you_mean(task_id, dag.task_dict)}")


class _Console:
    """Prints a task's log, without the `::group::` lines that only Airflow's UI uses."""

    def info(self, message: str, /, *args: Any, **_: Any) -> None:
        text = message % args if args else message
        if not text.startswith("::"):
            print(f"  {text.removeprefix('[rayxla] ')}", flush=True)

    warning = error = exception = info

    def debug(self, *args: Any, **_: Any) -> None:
        return None


def _no_bucket(self: StoreConnection, scheme: str, of_sources: bool) -> NoReturn:
    raise ConfigurationError(
        f"The task names {'an s3' if scheme == 's3' else 'a gs'}:// URI, and `rayxla run` reads nothing beyond this "
        "machine. For its source, give a "
        "local sample with --source. For a checkpoint or an object argument, name a local copy in the DAG."
    )


def _described(error: BaseException | None) -> str:
    if error is None or isinstance(error, RayXLAError):
        return f"{type(error).__name__}: {error}" if error else "no error that Airflow passed on."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "/site-packages/" not in frame.filename and is_users(frame.filename)]
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(own or frames[-3:]))}".rstrip()


def _instance_name(instance: Any) -> str:
    return f"{instance.task_id}[{instance.map_index}]" if instance.map_index >= 0 else str(instance.task_id)


class DagRun:
    def __init__(self, dag: Any, overrides: Overrides, say: Callable[[str], None]) -> None:
        self.dag, self.overrides, self.say = dag, overrides, say
        self.errors: dict[str, BaseException | None] = {}

    def _before_rendering(self, task: Any) -> None:
        self.say(f"Task {task.task_id}")
        if isinstance(task, _OURS):
            self.overrides.before_rendering(task)

    def _after_rendering(self, task: Any) -> None:
        if isinstance(task, _OURS):
            self.overrides.after_rendering(task)

    def _pin(self, alias: Alias, entry: Version) -> None:
        """A promotion writes a pin beside its checkpoint. A trial run must not do that in the DAG's real store."""
        if entry.checkpoint_uri.startswith(f"{self.overrides.store}/"):
            pins.pin(alias, entry, only_here=True)

    def _failed(self, context: Any) -> None:
        self.errors[context["ti"].task_id] = context.get("exception")

    def run(self, conf: Json, logical_date: datetime | None, skip: Sequence[str]) -> dict[str, str]:
        """Run the DAG, and return each task instance's state. Nothing is retried, and nobody is notified."""
        self.dag.on_success_callback = self.dag.on_failure_callback = None
        for task in self.dag.tasks:
            quiet = {
                **dict.fromkeys(_CALLBACKS, ()),
                "on_failure_callback": [self._failed],
                "retries": 0,
                "email": None,
            }
            getattr(task, "partial_kwargs", vars(task)).update(quiet)
        with (
            around_rendering(self._before_rendering, self._after_rendering),
            logging_to(_Console(), _OURS),
            replaced(promote.BaseAliasOperator, "pin", self._pin),
            replaced(StoreConnection, "_client", _no_bucket),
        ):
            run = self.dag.test(
                run_conf=conf,
                mark_success_pattern="|".join(map(re.escape, skip)) or None,
                **({"logical_date": logical_date, "run_after": logical_date} if logical_date else {}),
            )
        instances = sorted(
            run.get_task_instances(), key=lambda one: one.end_date.timestamp() if one.end_date else time.time()
        )
        return {_instance_name(one): str(one.state) for one in instances}

    def causes(self) -> list[str]:
        return [f"{name} failed with {_described(error)}" for name, error in self.errors.items()]
