import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import TaskDeferred
from airflow.triggers.base import BaseTrigger

from airflow_provider_rayxla import RayClusterCreateOperator, RayClusterDeleteOperator
from airflow_provider_rayxla.execution import cluster_waits, task_instance
from airflow_provider_rayxla.triggers import timing
from tests.support.kuberay import DEFINITIONS, SMALLEST_ROLE, KubeRay, manifest
from tests.support.kubernetes import Kubernetes, can_run_kubernetes
from tests.support.simulation import Log, Values, as_stored


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    if not can_run_kubernetes():
        pytest.skip("needs etcd, kube-apiserver and kube-controller-manager")
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as running:
        running.install(DEFINITIONS)
        yield running


@pytest.fixture(scope="module")
def kuberay(kubernetes, bare_python, tmp_path_factory):
    with KubeRay(kubernetes, tmp_path_factory.mktemp("kuberay"), python=bare_python) as running:
        yield running


@pytest.fixture
def namespace(kubernetes):
    """In which Airflow has the manual's Role, and no other right."""
    return kubernetes.new_namespace(SMALLEST_ROLE["rules"])


class Instance:
    """A task instance, whose tries run in this process on the real clock."""

    def __init__(self, run, task_id, operator, **arguments):
        self.run, self.task_id, self.build = run, task_id, partial(operator, task_id=task_id, **arguments)
        self.xcom, self.state_store, self.state, self.try_number, self.running = Values(), Values(), None, 0, None
        self.deferred_with = []
        run.instances[task_id] = self

    def __call__(self, **arguments):
        self.try_number += 1
        self.xcom.clear()
        self.state, self.running = "running", self.build(**arguments)
        try:
            return self.running.execute(self._context())
        except TaskDeferred as deferred:
            self.deferred_with.append(as_stored(deferred.trigger.serialize()[1]))
            self.state, self.running = "deferred", type(deferred.trigger)(**self.deferred_with[-1])
        event = asyncio.run(anext(self.running.run()))
        self.state, self.running = "running", self.build(**arguments)
        return self.running.execute_complete(self._context(), as_stored(event.payload))

    def kill(self, state):
        self.state = state
        if killing := self.running.on_kill():
            asyncio.run(killing)

    def _context(self):
        where = {"dag_id": "Nightly_Retrain", "run_id": "run", "task_id": self.task_id, "map_index": -1}
        return {
            "ti": SimpleNamespace(**where, try_number=self.try_number, max_tries=9, xcom_push=self.xcom.set),
            "dag": SimpleNamespace(fileloc=str(self.run.folder / "dag.py")),
            "dag_run": SimpleNamespace(logical_date=None, run_after=datetime(2026, 1, 1, tzinfo=UTC)),
            "task_state_store": self.state_store,
            "params": {"image": "fake"},
        }


@pytest.fixture
def run(kubernetes, kuberay, namespace, tmp_path, monkeypatch):
    """A DAG run with the tasks `create` and `delete`. `start` runs a try beside the test."""
    run = SimpleNamespace(instances={}, log=Log(), folder=tmp_path)

    def connect(*arguments, **options):
        connection = kubernetes.connection(*arguments, namespace=namespace, **options)
        monkeypatch.setenv("AIRFLOW_CONN_K8S", json.dumps(connection))

    def states(dag_id, map_index, task_ids, run_ids):
        return {run_ids[0]: {task_ids[0]: run.instances[task_ids[0]].state}}

    xcom = SimpleNamespace(
        get_one=lambda key, task_id, **_: run.instances[task_id].xcom.get(key),
        set=lambda key, value, task_id, **_: run.instances[task_id].xcom.set(key, value),
    )
    monkeypatch.setattr(task_instance, "XCom", xcom)
    monkeypatch.setattr(task_instance, "RuntimeTaskInstance", SimpleNamespace(get_task_states=states))
    monkeypatch.setattr(timing, "_LONGEST_SETTLE_SECONDS", 0)
    monkeypatch.setattr(cluster_waits, "_REFUSAL_SECONDS", 1)
    for logs in (BaseOperator, BaseTrigger):
        monkeypatch.setattr(logs, "log", run.log)
    connect()
    run.connect, run.task = connect, partial(Instance, run)
    given = {"kubernetes_conn_id": "k8s", "dashboard_url": kuberay.dashboard_url, "startup_timeout": 120}
    run.create = run.task("create", RayClusterCreateOperator, manifest=manifest(), **given)
    run.delete = lambda: run.task("delete", RayClusterDeleteOperator)(ray_cluster=run.create.xcom["return_value"])
    with ThreadPoolExecutor() as pool:
        run.start = pool.submit
        yield run
        kuberay.idle.clear()
        kuberay.stuck.clear()
        for job in kubernetes.all("rayjobs", namespace):
            kubernetes.delete("rayjobs", job)
