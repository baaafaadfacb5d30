"""What needs no server: names, arguments, what KubeRay's objects say, and the shape of the DAG."""

import re

import pytest
from airflow.sdk import DAG, TriggerRule
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_rayxla import RayClusterCreateOperator, RayClusterDeleteOperator, RayJobOperator, errors
from airflow_provider_rayxla.kuberay import status
from airflow_provider_rayxla.kuberay.manifest import name_for, ray_job
from airflow_provider_rayxla.planning.ray_cluster import as_manifest, as_namespace, as_url_pattern
from airflow_provider_rayxla.protocol.task import ClusterRef, TaskRef
from tests.support.kuberay import manifest

TASK = TaskRef("dag", "run", "create")
REF = ClusterRef("dag-create", "ml", "k8s", "owner", cluster_name="dag-create-abcde", expires_at=86400)


def job(**fields):
    return {**ray_job(manifest(), REF, TASK, 3600), "status": {"rayClusterName": REF.cluster_name, **fields}}


@given(st.text(), st.text(), st.text())
def test_a_name_is_valid_short_and_of_one_task_instance(dag_id, run_id, task_id):
    name = name_for(TaskRef(dag_id, run_id, task_id))

    assert re.fullmatch(r"[a-z][-a-z0-9]{0,42}[a-z0-9]", name)
    assert name == name_for(TaskRef(dag_id, run_id, task_id, try_number=2))
    assert name not in {name_for(TaskRef(dag_id, run_id + "x", task_id)), name_for(TaskRef(dag_id, run_id, task_id, 0))}


def test_a_long_name_is_cut():
    assert re.fullmatch(r"(x{31})-[0-9a-f]{12}", name_for(TaskRef("9_" + "X" * 250, "run", "group.create")))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read.*No such file"),
        ("", "has 0 documents"),
        ("a: [", "cannot be read"),
        ("- a", "must be a dict"),
        ("kind: ConfigMap\n---\nkind: RayCluster", "has 2 documents"),
        ("{apiVersion: ray.io/v1, kind: RayJob}", "kind RayCluster, but has ray.io/v1 and RayJob"),
        ("{apiVersion: ray.io/v1, kind: RayCluster, spec: {}}", "no spec.headGroupSpec"),
        (str({**manifest(), "workerGroupSpecs": []}), "'workerGroupSpecs' at its top"),
        (str(manifest(headGroupSpec={"headService": {"metadata": {"name": "ray"}}})), "two runs would then share"),
        (str(manifest(upgradeStrategy={"type": "Recreate"})), "spec.upgradeStrategy, with which"),
        (str({**manifest(), "metadata": {"labels": ["a"]}}), "its labels, must be a mapping"),
    ],
)
def test_a_wrong_manifest_is_explained(tmp_path, content, words):
    if content is not None:
        (tmp_path / "cluster.yaml").write_text(content)

    with pytest.raises(errors.ConfigurationError, match=words):
        ray_job(as_manifest("manifest", "cluster.yaml", tmp_path, str), REF, TASK, 60)


@pytest.mark.parametrize(
    ("convert", "value"),
    [(as_url_pattern, url) for url in ("http://{cluster}", "http://{}", "http://{name", "ray://{name}", "http://a:b@c")]
    + [(as_namespace, name) for name in ("ML", "a/b", "-a")],
)
def test_wrong_addresses_are_refused(convert, value):
    with pytest.raises(errors.ConfigurationError):
        convert("argument", value)


def test_the_head_s_service_is_asked_as_soon_as_the_head_is_ready():
    def pod(role, ready):
        conditions = [{"type": "Ready", "status": ready}]
        return {"metadata": {"labels": {"ray.io/node-type": role}}, "status": {"conditions": conditions}}

    assert status.dashboard_address(job(), [pod("head", "False"), pod("worker", "True")]) is None
    assert status.dashboard_address(job(), [pod("head", "True")]) == "http://dag-create-abcde-head-svc.ml.svc:8265"
    assert status.dashboard_address(job(dashboardURL="head.ml.svc.corp:9000"), []) == "http://head.ml.svc.corp:9000"


@pytest.mark.parametrize(
    ("found", "now", "kind", "words"),
    [
        (None, 86399, errors.ClusterGoneError, "was deleted"),
        (None, 86400, errors.ClusterGoneError, "max_lifetime ended at 1970-01-02 00:00 UTC"),
        (job(rayClusterName="dag-create-other"), 0, errors.JobLostError, "was replaced"),
        (job(jobDeploymentStatus="Complete"), 0, errors.ClusterGoneError, "rayxla-cluster-lifetime was stopped"),
        (
            job(jobDeploymentStatus="Failed", reason="AppFailed", message="no head"),
            0,
            errors.ClusterGoneError,
            "no head",
        ),
    ],
)
def test_why_a_cluster_is_gone(found, now, kind, words):
    error = status.why_ended(found, REF, now)

    assert type(error) is kind and words in error.message
    assert status.why_ended(job(jobDeploymentStatus="Running"), REF, now) is None


def test_the_teardown_follows_all_who_use_the_cluster_and_never_decides_the_run_s_state():
    with DAG("dag"):
        create, other = (RayClusterCreateOperator(task_id=name, manifest={}) for name in ("create", "other"))
        RayJobOperator(task_id="plain", entrypoint="a", ray_cluster=create.output)
        RayJobOperator.partial(task_id="mapped", ray_cluster=create.output).expand(entrypoint=["a"])
        RayJobOperator(task_id="elsewhere", entrypoint="a", ray_cluster=other.output)
        delete = RayClusterDeleteOperator(task_id="delete", ray_cluster=create.output).as_teardown(setups=create)

    assert delete.upstream_task_ids == {"create", "plain", "mapped"}
    assert create.is_setup and other.is_setup and delete.is_teardown and not delete.on_failure_fail_dagrun
    assert delete.trigger_rule == TriggerRule.ALL_DONE
