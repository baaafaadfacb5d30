"""The operators on a real API server, with KubeRay's stand-in and dashboards that run nothing."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_rayxla import RayJobOperator, RayJobSensor, errors
from airflow_provider_rayxla.execution import cluster_waits
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.task import ClusterRef
from tests.support.kuberay import NO_NODE, SMALLEST_ROLE, manifest
from tests.support.kubernetes import Kubernetes, KubernetesProxy
from tests.support.proxy import CUT, LOSE_REPLY
from tests.support.waiting import wait_for

pytestmark = pytest.mark.services
either_mode = pytest.mark.parametrize("deferrable", [False, True], ids=["blocking", "deferred"])
ON_NO_NODE = {"workers": 2, "worker_pod": {"nodeSelector": {"tpu": "v6e"}}}


def said(run, words):
    return wait_for(lambda: run.log.having(words), f"the log to say {words!r}", timeout=60)


def is_running(kubernetes, namespace):
    return kubernetes.all("rayjobs", namespace)[0]["status"]["jobDeploymentStatus"] == "Running"


def job_on(run, kuberay, cluster, **arguments):
    """A task, its try beside the test, and its job once that runs."""
    task = run.task("job", RayJobOperator, entrypoint="work", ray_cluster=cluster, poll_interval=0.2, **arguments)
    trying, jobs = run.start(task), kuberay.head(cluster).dashboard.jobs
    return task, trying, wait_for(lambda: next(iter(jobs.values()), None), "the job", timeout=60)


@either_mode
def test_a_job_runs_on_the_cluster_which_then_goes(run, kubernetes, kuberay, namespace, deferrable):
    cluster = run.create(deferrable=deferrable)
    token, (held,) = kuberay.head(cluster).token, kubernetes.all("rayjobs", namespace)
    task, trying, job = job_on(run, kuberay, cluster, deferrable=deferrable)
    job.output = "a line of the job\n"
    job.end("SUCCEEDED", 0)

    assert trying.result() == {"job_id": job.job_id}
    assert run.task("wait", RayJobSensor)(job_id=job.job_id, ray_cluster=cluster, deferrable=deferrable) is None
    run.delete()

    assert kubernetes.contents(namespace) == []
    assert held["spec"]["activeDeadlineSeconds"] == 24 * 3600
    url = kuberay.dashboard_url.format(namespace=namespace, name=held["status"]["rayClusterName"])
    assert task.xcom["rayxla_job_url"] == f"{url}/#/jobs/{job.job_id}" and run.create.xcom["dashboard_url"] == url
    assert run.log.having("a line of the job") and run.log.having("is gone")
    assert len(task.deferred_with + run.create.deferred_with) == 2 * deferrable
    assert token not in repr([run.log, [(t.xcom, t.state_store, t.deferred_with) for t in run.instances.values()]])


def test_a_retry_takes_the_cluster_and_a_changed_manifest_replaces_it(run, kubernetes, kuberay, namespace):
    first = run.create()
    wait_for(lambda: is_running(kubernetes, namespace), "KubeRay to report the dashboard's address")
    assert run.create(dashboard_url=None) == {**first, "dashboard_url": kuberay.head(first).url}

    kuberay.stuck.add(namespace)
    replacing = run.start(run.create, manifest=manifest(workers=1))
    said(run, "The earlier cluster is being removed")
    wait_for(lambda: (namespace, first["cluster_name"]) not in kuberay.heads, "the head to end")
    assert kuberay.clusters_made(namespace) == [first["cluster_name"]]
    kuberay.stuck.clear()
    second = replacing.result()

    assert kuberay.clusters_made(namespace) == [first["cluster_name"], second["cluster_name"]]
    assert second["name"] == first["name"] and len(kubernetes.all("rayclusters", namespace)) == 1


def test_a_changed_namespace_leaves_nothing_in_the_first(run, kubernetes, namespace):
    run.create()
    other = kubernetes.new_namespace(SMALLEST_ROLE["rules"])

    assert run.create(namespace=other)["namespace"] == other
    assert kubernetes.contents(namespace) == []
    run.delete()


def test_lost_replies_and_an_outage_lead_to_one_cluster_and_to_its_removal(run, kubernetes, kuberay, namespace):
    faults = {"POST": [503, LOSE_REPLY], "GET": [429, CUT], "DELETE": [500, LOSE_REPLY]}
    with KubernetesProxy(kubernetes) as proxy:
        proxy.fault = lambda method, path: faults[method].pop(0) if "rayjobs" in path and faults[method] else None
        run.connect(url=proxy.url)
        cluster = run.create()
        run.delete()

    assert faults == {"POST": [], "GET": [], "DELETE": []}
    assert kuberay.clusters_made(namespace) == [cluster["cluster_name"]] and kubernetes.contents(namespace) == []


def test_the_same_task_of_another_airflow_neither_takes_nor_deletes_the_cluster(run, kubernetes, namespace):
    run.create()
    before = kubernetes.contents(namespace)
    run.create.state_store.clear()

    with pytest.raises(errors.ConfigurationError, match="exists, and this task did not make it"):
        run.create()
    run.delete()

    assert kubernetes.contents(namespace) == before and run.log.having("did not make is left as it is")
    assert "deletionTimestamp" not in kubernetes.all("rayjobs", namespace)[0]["metadata"]


def test_waiting_ends_with_the_dashboard_and_a_job_hears_why_no_worker_comes(run, kubernetes, kuberay, namespace):
    cluster = run.create(manifest=manifest(**ON_NO_NODE))
    assert not is_running(kubernetes, namespace)

    _, trying, _ = job_on(run, kuberay, cluster, entrypoint_resources={"TPU": 4}, startup_timeout=2)

    assert isinstance(trying.exception(), errors.StartupTimeoutError)
    assert run.log.having(f"(and 1 more) cannot be scheduled: {NO_NODE}")


@pytest.mark.parametrize(
    ("fault", "deferrable", "words"),
    [
        ("image", True, 'ImagePullBackOff: Back-off pulling image "typo"'),
        ("quota", False, "exceeded quota: small"),
        ("node", False, f"cannot be scheduled: {NO_NODE}"),
        ("operator", False, "Is its operator running"),
        ("token", False, "only if the manifest sets spec.authOptions.mode"),
    ],
)
def test_the_log_says_what_is_waited_for_and_a_timeout_removes_all(
    run, kubernetes, kuberay, namespace, fault, deferrable, words
):
    given = manifest("typo") if fault == "image" else manifest(authOptions={}) if fault == "token" else manifest()
    if fault == "quota":
        kubernetes.create("resourcequotas", namespace, {"metadata": {"name": "small"}, "spec": {"hard": {"pods": 0}}})
        wait_for(lambda: kubernetes.get("resourcequotas", namespace, "small")["status"].get("used"), "the quota")
    if fault == "node":
        given["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = {"pool": "none"}
    if fault == "operator":
        kuberay.idle.add(namespace)

    trying = run.start(run.create, manifest=given, deferrable=deferrable, startup_timeout=8)

    error = trying.exception()
    assert isinstance(error, errors.StartupTimeoutError) and not isinstance(error, AirflowFailException)
    assert words in error.message and "within startup_timeout (8 s)" in error.message and run.log.having(words)
    assert kubernetes.contents(namespace) == []


def test_execution_timeout_also_counts_while_deferred(run, kubernetes, namespace):
    with pytest.raises(errors.StartupTimeoutError, match=r"within execution_timeout \(2 s\)"):
        run.create(manifest=manifest("typo"), deferrable=True, execution_timeout=timedelta(seconds=2))

    assert kubernetes.contents(namespace) == []


@either_mode
def test_an_evicted_task_leaves_its_cluster_and_a_marked_one_removes_it(run, kubernetes, namespace, deferrable):
    trying = run.start(run.create, manifest=manifest("typo"), deferrable=deferrable)
    said(run, "ImagePullBackOff")

    run.create.kill(run.create.state)
    said(run, "is left as it is")
    assert "deletionTimestamp" not in kubernetes.all("rayjobs", namespace)[0]["metadata"]
    run.create.kill("failed")

    said(run, "the task was marked failed")
    assert isinstance(trying.exception(), errors.RayXLAError) and kubernetes.contents(namespace) == []


def test_a_teardown_fails_while_a_pod_is_left_and_ends_the_pods_without_kuberay(run, kubernetes, kuberay, namespace):
    ref = from_json(ClusterRef, run.create())
    kuberay.stuck.add(namespace)
    kuberay.idle.add(namespace)

    with pytest.raises(errors.ClusterUnreachableError, match=f"not confirmed.*pod {ref.cluster_name}-head"):
        cluster_waits.remove(ref, run.log, seconds=1)
    kuberay.stuck.clear()
    wait_for(lambda: kubernetes.contents(namespace) == [f"rayjobs/{ref.name}"], "all but the RayJob to go")
    kuberay.idle.clear()
    run.delete()

    assert kubernetes.contents(namespace) == []


@either_mode
def test_max_lifetime_removes_the_cluster_and_the_job_says_so(run, kubernetes, kuberay, namespace, deferrable):
    cluster = run.create(max_lifetime="2:00:00")
    task, trying, _ = job_on(run, kuberay, cluster, deferrable=deferrable)
    wait_for(lambda: is_running(kubernetes, namespace), "the RayJob to run")

    kuberay.expire(namespace)

    error = trying.exception()
    assert isinstance(error, errors.ClusterGoneError) and isinstance(error, AirflowFailException)
    assert "was cut off" in error.message and "reached its max_lifetime of 2:00:00" in error.message
    assert kubernetes.contents(namespace) == [f"rayjobs/{cluster['name']}"]

    again = run.create(max_lifetime="2:00:00")
    kuberay.head(again).dashboard.on_submit = lambda job: job.end("SUCCEEDED", 0)
    assert "-try2-" in task(ray_cluster=again)["job_id"] and again["cluster_name"] != cluster["cluster_name"]


def test_a_job_that_fails_as_its_cluster_expires_names_the_limit(run, kubernetes, kuberay, namespace):
    cluster = run.create()
    _, trying, job = job_on(run, kuberay, cluster)
    kuberay.idle.add(namespace)
    expired = {"jobDeploymentStatus": "Failed", "reason": "DeadlineExceeded"}

    kubernetes.patch("rayjobs", kubernetes.all("rayjobs", namespace)[0], status=expired)
    job.end("FAILED", 143)

    assert "max_lifetime" in trying.exception().message and "exit code 143" in trying.exception().traceback


def test_a_job_is_attached_to_and_stopped_and_outlives_an_outage_of_kubernetes(run, kubernetes, kuberay):
    cluster = run.create()
    dashboard = kuberay.head(cluster).dashboard
    task = run.task("job", RayJobOperator, entrypoint="work", ray_cluster=cluster, poll_interval=0.2)
    task(wait_for_completion=False)
    task.state_store["rayxla_job"]["returned"] = False
    with KubernetesProxy(kubernetes) as proxy:
        run.connect(url=proxy.url)
        trying = run.start(task)
        said(run, "Attached to job")
        # The first look needs Kubernetes, for Ray's token.
        asked = len(dashboard.requests)
        wait_for(lambda: len(dashboard.requests) > asked, "the first look at the job")
        proxy.fault = lambda method, path: 503
        dashboard.fail(502)
        said(run, "still watching")
        dashboard.heal()

        task.kill("failed")

        assert isinstance(trying.exception(), errors.JobStoppedError) and dashboard.statuses() == ["STOPPED"]


def test_a_job_never_goes_to_the_connection_s_cluster_instead(run):
    cluster = run.create()
    run.delete()
    task = run.task("job", RayJobOperator, entrypoint="work")

    with pytest.raises(errors.ClusterGoneError, match=r"was deleted.*Clear this task with Downstream"):
        task(ray_cluster=cluster)
    with pytest.raises(errors.ConfigurationError, match="never came up"):
        task(ray_cluster={**cluster, "dashboard_url": None})
    with pytest.raises(errors.ConfigurationError, match=r"ray_cluster=create\.output"):
        task(ray_cluster="None")


def test_a_file_is_rendered_and_a_secret_of_ones_own_has_the_token(run, kubernetes, kuberay, namespace, tmp_path):
    kubernetes.create("secrets", namespace, {"metadata": {"name": "own"}, "stringData": {"auth_token": "mine"}})
    given = manifest("{{ params.image }}", authOptions={"mode": "token", "secretName": "own"})
    given["metadata"]["labels"] = {"team": "ml"}
    (tmp_path / "cluster.yaml").write_text(f"---\n{yaml.safe_dump(given)}---\n")

    assert kuberay.head(run.create(manifest="cluster.yaml")).token == "mine"
    assert kubernetes.all("rayclusters", namespace)[0]["metadata"]["labels"]["team"] == "ml"


def test_the_example_s_manifest_is_taken(run, kubernetes, namespace):
    example = Path(__file__).parents[2] / "dags_examples" / "tpu_cluster.yaml"

    run.create(manifest=yaml.safe_load(example.read_text().replace("YOUR_IMAGE", "fake")))

    assert [pod["metadata"]["labels"]["ray.io/node-type"] for pod in kubernetes.all("pods", namespace)] == ["head"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (manifest(enableAutoscaling=True), r"Kubernetes rejected.*unknown field.*enableAutoscaling"),
        (manifest(workers="two"), r"Kubernetes rejected.*workerGroupSpecs\[0\]\.replicas.*integer"),
        (manifest(rayVersion=""), "KubeRay rejected the manifest.*not valid"),
    ],
)
def test_a_rejected_manifest_fails_for_good_with_the_server_s_words(run, kubernetes, namespace, given, words):
    with pytest.raises(AirflowFailException, match=words):
        run.create(manifest=given)

    assert kubernetes.contents(namespace) == []


RIGHTS = [(verb, rule["resources"][0]) for rule in SMALLEST_ROLE["rules"] for verb in rule["verbs"]]


@pytest.mark.parametrize(("verb", "resource"), RIGHTS)
def test_each_right_of_the_manual_s_role_is_asked_for_before_anything_is_made(run, kubernetes, verb, resource):
    rules = [
        {**rule, "verbs": [one]}
        for rule in SMALLEST_ROLE["rules"]
        for one in rule["verbs"]
        if (one, rule["resources"]) != (verb, [resource])
    ]
    namespace = kubernetes.new_namespace(rules)

    with pytest.raises(AirflowFailException, match=rf"may not: {verb} {resource}(\.ray\.io)?\. .*smallest Role"):
        run.create(namespace=namespace)

    assert kubernetes.contents(namespace) == [] and "return_value" not in run.create.xcom


def test_mistakes_in_the_set_up_are_named(run, monkeypatch, tmp_path):
    def refused(words, **arguments):
        with pytest.raises(errors.ConfigurationError, match=words) as raised:
            run.create(**arguments)
        return str(raised.value)

    refused("There is no connection 'k9s'", kubernetes_conn_id="k9s")
    run.connect("nobody")
    refused("does not accept the connection's credentials")
    run.connect("admin")
    refused('namespaces "nowhere" not found', namespace="nowhere")
    run.create.state_store.clear()
    run.connect(kube_config="users: [{token: hunter2")
    assert "hunter2" not in refused("The connection 'k8s' cannot be used")
    with Kubernetes(tmp_path / "bare") as bare:
        monkeypatch.setenv("AIRFLOW_CONN_K8S", json.dumps(bare.connection("admin")))
        refused("KubeRay is not installed")
    monkeypatch.setitem(sys.modules, "airflow.providers.cncf.kubernetes.hooks.kubernetes", None)
    refused(r"airflow-provider-rayxla\[kubernetes\]")
