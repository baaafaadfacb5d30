"""Whole DAG runs: the real scheduler, a real API server, and a real Ray that KubeRay's stand-in starts."""

import pytest

from tests.support.kuberay import manifest
from tests.support.waiting import wait_for


class Run:
    def __init__(self, airflow, **conf):
        self.airflow, self.key = airflow, ("own_cluster", airflow.trigger("own_cluster", conf))

    def xcom(self, task_id, key="return_value"):
        return self.airflow.xcom(*self.key, task_id, key)

    def log(self, task_id):
        return self.airflow.task_log(*self.key, task_id)

    def states(self):
        """Once the run has ended."""
        state = wait_for(lambda: {self.airflow.run_state(*self.key)} & {"success", "failed"}, self.key, timeout=600)
        return {"run": state.pop()} | {ti["task_id"]: ti["state"] for ti in self.airflow.task_instances(*self.key)}


@pytest.fixture
def start(airflow, kubernetes, kuberay, namespace):
    airflow.add_connection("k8s", **kubernetes.connection())

    def start(train=None, **create):
        given = {"kubernetes_conn_id": "k8s", "namespace": namespace, "dashboard_url": kuberay.dashboard_url}
        return Run(airflow, create=given | create, train=train or {})

    return start


@pytest.mark.long
def test_training_that_max_lifetime_cut_off_resumes_on_a_new_cluster(
    start, airflow, kubernetes, kuberay, namespace, tmp_path
):
    (gate := tmp_path / "gate").touch()
    train = {"store": str(tmp_path / "store"), "model_kwargs": {"gate": str(gate)}}
    run = start(train, manifest=manifest("ray"), deferrable=True)
    wait_for(lambda: "step-4." in (run.xcom("train", "checkpoint_uri") or ""), "the checkpoint of step 4", timeout=600)
    first = run.xcom("create")
    token, jobs = kuberay.head(first).token, kuberay.head(first).job_ids()

    kuberay.expire(namespace)

    assert run.states() == {"run": "failed", "create": "success", "train": "failed", "delete": "success"}
    assert "was cut off" in run.log("train") and "reached its max_lifetime" in run.log("train")
    assert kubernetes.contents(namespace) == [] and sorted(jobs)[-1] == "rayxla-cluster-lifetime"
    assert [log for log in (airflow.folder / "logs").rglob("*.log") if token in log.read_text()] == []

    gate.unlink()
    chosen = {"task_ids": ["train"], "include_downstream": True, "only_failed": False, "dry_run": False}
    airflow.api.post(
        "/dags/own_cluster/clearTaskInstances", json={"dag_run_id": run.key[1], **chosen}
    ).raise_for_status()

    assert set(run.states().values()) == {"success"}, run.log("train")
    assert (run.xcom("train")["resumed_from_step"], run.xcom("train")["step"]) == (4, 16)
    assert kuberay.clusters_made(namespace) == [first["cluster_name"], run.xcom("create")["cluster_name"]]
    assert kubernetes.contents(namespace) == []


def test_the_teardown_runs_after_a_marked_setup_and_after_one_that_made_nothing(start, airflow, kubernetes, namespace):
    marked = [start(manifest=manifest("typo"), deferrable=deferrable) for deferrable in (False, True)]
    wrong = start(manifest={})
    for run in marked:
        wait_for(lambda run=run: "ImagePullBackOff" in run.log("create"), "the reason to reach the log")
        airflow.mark(*run.key, "create", "failed")

    for run in (*marked, wrong):
        assert run.states() == {"run": "failed", "create": "failed", "train": "upstream_failed", "delete": "success"}
    assert kubernetes.contents(namespace) == []
    assert all("is gone" in run.log("delete") for run in marked) and "named no cluster" in wrong.log("delete")
