"""A stand-in for KubeRay's operator, and for the nodes, on a real API server.

It has the states and fields of KubeRay that the provider relies on. A head whose image is `ray` is a real local Ray,
one whose image is `fake` is a `FakeDashboard`, and any other image cannot be pulled.
"""

import base64
import re
import secrets
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import httpx
import yaml

from airflow_provider_rayxla.local.ray import RayCluster
from tests.support.dashboard import FakeDashboard
from tests.support.proxy import Proxy

MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "kubernetes.md").read_text()
SMALLEST_ROLE = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])
NO_NODE = "0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector."
_CLOCK = SimpleNamespace(after=lambda seconds, action: threading.Timer(seconds, action).start())
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT, _NUMBER, _FLAG = ({"type": name} for name in ("string", "integer", "boolean"))


def _having(**properties):
    return {"type": "object", "properties": properties}


def _definition(kind, spec):
    schema = {"openAPIV3Schema": _having(spec=spec, status=_ANYTHING)}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "metadata": {"name": f"{names['plural']}.ray.io"},
        "spec": {"group": "ray.io", "scope": "Namespaced", "names": names, "versions": [version]},
    }


_GROUP = {"template": _ANYTHING, "rayStartParams": _ANYTHING}
_COUNTS = dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "numOfHosts"), _NUMBER)
_CLUSTER = _having(
    rayVersion=_TEXT,
    enableInTreeAutoscaling=_FLAG,
    authOptions=_having(mode=_TEXT, secretName=_TEXT),
    headGroupSpec=_having(**_GROUP),
    workerGroupSpecs={"type": "array", "items": _having(groupName=_TEXT, **_COUNTS, **_GROUP)},
)
_JOB = _having(
    **dict.fromkeys(("submissionMode", "jobId", "entrypoint"), _TEXT),
    activeDeadlineSeconds=_NUMBER,
    shutdownAfterJobFinishes=_FLAG,
    rayClusterSpec=_CLUSTER,
)
DEFINITIONS = [_definition("RayCluster", _CLUSTER), _definition("RayJob", _JOB)]


def manifest(image="fake", workers=0, worker_pod=None, **spec):
    def template(**more):
        return {"spec": {"containers": [{"name": "ray", "image": image}], **more}}

    group = {"groupName": "slice", "replicas": workers, "template": template(**worker_pod or {})}
    given = {"authOptions": {"mode": "token"}, "headGroupSpec": {"template": template()}, "workerGroupSpecs": [group]}
    given["rayVersion"] = "2.61.0"
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "mine"}, "spec": given | spec}


def _owned_by(kind, owner, name, **metadata):
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    reference = {"apiVersion": "ray.io/v1", "kind": kind, "controller": True, "blockOwnerDeletion": True, **identity}
    return {"name": name, "ownerReferences": [reference], **metadata}


def _is(pod, condition):
    return {"type": condition, "status": "True"}.items() <= (pod["status"].get("conditions") or [{}])[0].items()


class _FakeHead(Proxy):
    def __init__(self, token):
        super().__init__("http://127.0.0.1:1")
        self.dashboard, self.token = FakeDashboard(_CLOCK), token
        self.dashboard.token = token

    def forward(self, method, path, body, headers):
        reply = self.dashboard.handle_request(httpx.Request(method, self.url + path, content=body, headers=headers))
        return reply.status_code, reply.read(), []


class _Ingress(Proxy):
    """Leads /<namespace>/<RayCluster>/ to that cluster's dashboard."""

    def __init__(self, heads):
        super().__init__("http://127.0.0.1:1")
        self.heads = heads

    def forward(self, method, path, body, headers):
        _, namespace, name, rest = path.split("/", 3)
        with suppress(KeyError, httpx.TransportError), httpx.Client(trust_env=False, timeout=60) as client:
            url = f"{self.heads[namespace, name].url}/{rest}"
            reply = client.request(method, url, content=body, headers={**headers, "Accept-Encoding": "identity"})
            return reply.status_code, reply.content, []
        return 503, b"no backend", []


class KubeRay:
    """In the namespaces of `idle`, the operator is down. Those of `stuck` have pods that do not end."""

    def __init__(self, kubernetes, folder, **ray_options):
        self.kubernetes, self.folder, self.ray_options = kubernetes, folder, ray_options
        self.heads, self.made, self.idle, self.stuck = {}, [], set(), set()
        self._ingress, self._ending = _Ingress(self.heads), threading.Event()
        self.dashboard_url = self._ingress.url + "/{namespace}/{name}"
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._ingress.__enter__()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.join()
        for service in (*self.heads.values(), self._ingress):
            service.__exit__()

    def head(self, result):
        return self.heads[result["namespace"], result["cluster_name"]]

    def clusters_made(self, namespace):
        return [name for where, name in self.made if where == namespace]

    def expire(self, namespace):
        """Make the namespace's RayJob as old as its deadline."""
        (job,) = self.kubernetes.all("rayjobs", namespace)
        started = datetime.fromtimestamp(time.time() - job["spec"]["activeDeadlineSeconds"], UTC)
        self.kubernetes.patch("rayjobs", job, status={"startTime": f"{started:%FT%TZ}"})

    def _run(self):
        while not self._ending.wait(0.2):
            for plural, reconcile in (("rayjobs", self._job), ("rayclusters", self._cluster), ("pods", self._pod)):
                for found in self.kubernetes.all(plural):
                    namespace = found["metadata"]["namespace"]
                    if plural == "pods" or namespace not in self.idle:
                        # An object may have gone since it was listed.
                        with suppress(httpx.HTTPStatusError):
                            reconcile(found, namespace)

    def _job(self, job, namespace):
        spec, status, patch = job["spec"], job.get("status", {}), self.kubernetes.patch
        state = status.get("jobDeploymentStatus")
        cluster = state and self.kubernetes.get("rayclusters", namespace, status.get("rayClusterName", "none"))
        if "deletionTimestamp" in job["metadata"]:
            others = [name for name in job["metadata"]["finalizers"] if not name.startswith("ray.io/")]
            patch(
                "rayjobs", job, metadata={"finalizers": others, "resourceVersion": job["metadata"]["resourceVersion"]}
            )
        elif not state:
            self._admit(job)
        elif state == "Failed" and cluster and spec.get("shutdownAfterJobFinishes"):
            self.kubernetes.delete("rayclusters", cluster)
        elif state in ("Initializing", "Running"):
            started = datetime.fromisoformat(status["startTime"]).timestamp()
            if time.time() >= started + spec.get("activeDeadlineSeconds", 1e9):
                patch("rayjobs", job, status={"jobDeploymentStatus": "Failed", "reason": "DeadlineExceeded"})
            elif not cluster:
                metadata = _owned_by("RayJob", job, status["rayClusterName"], labels=job["metadata"].get("labels"))
                body = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata}
                self.kubernetes.create("rayclusters", namespace, {**body, "spec": spec["rayClusterSpec"]})
                self.made.append((namespace, status["rayClusterName"]))
            elif state == "Initializing" and cluster.get("status", {}).get("state") == "ready":
                self._start_running(job, self.heads[namespace, status["rayClusterName"]])

    def _admit(self, job):
        name, spec = job["metadata"]["name"], job["spec"]["rayClusterSpec"]
        lacks_version = spec.get("authOptions") and not spec.get("rayVersion")
        if lacks_version or not re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", name):
            status = {"jobDeploymentStatus": "ValidationFailed", "reason": "ValidationFailed", "message": "not valid"}
        else:
            version = job["metadata"]["resourceVersion"]
            finalizer = {"finalizers": ["ray.io/rayjob-finalizer"], "resourceVersion": version}
            self.kubernetes.patch("rayjobs", job, metadata=finalizer)
            status = {"jobDeploymentStatus": "Initializing", "startTime": f"{datetime.now(UTC):%FT%TZ}"}
            status["rayClusterName"] = f"{name}-{secrets.token_hex(3)[:5]}"
        self.kubernetes.patch("rayjobs", job, status=status)

    def _start_running(self, job, head):
        spec = job["spec"]
        # No deadline is checked in this state.
        state = "Waiting" if spec["submissionMode"] == "InteractiveMode" and not spec.get("jobId") else "Running"
        if isinstance(head, RayCluster) and spec["submissionMode"] == "HTTPMode":
            head.api.post("/api/jobs/", json={"entrypoint": spec["entrypoint"], "submission_id": spec["jobId"]})
        address = head.url.removeprefix("http://")
        self.kubernetes.patch("rayjobs", job, status={"jobDeploymentStatus": state, "dashboardURL": address})

    def _cluster(self, cluster, namespace):
        if "deletionTimestamp" in cluster["metadata"]:
            return
        name, spec = cluster["metadata"]["name"], cluster["spec"]
        wanted = [("head", "head", spec["headGroupSpec"])]
        for group in spec.get("workerGroupSpecs", []):
            wanted += [(f"{group['groupName']}-{index}", "worker", group) for index in range(group["replicas"])]
        pods, failures = [self.kubernetes.get("pods", namespace, f"{name}-{end}") for end, _, _ in wanted], []
        for pod, (end, role, group) in zip(pods, wanted, strict=True):
            labels = group["template"].get("metadata", {}).get("labels", {})
            labels = {**labels, "ray.io/cluster": name, "ray.io/node-type": role}
            # The finalizer does what a node's kubelet would: the pod stays until its processes have ended.
            metadata = _owned_by("RayCluster", cluster, f"{name}-{end}", labels=labels, finalizers=["tests/node"])
            try:
                pod or self.kubernetes.create("pods", namespace, {**group["template"], "metadata": metadata})
            except httpx.HTTPStatusError as error:
                message = error.response.json()["message"]
                failures = [{"type": "ReplicaFailure", "status": "True", "message": message}]
        state = "ready" if all(pod and _is(pod, "Ready") for pod in pods) else None
        self.kubernetes.patch("rayclusters", cluster, status={"state": state, "conditions": failures})

    def _pod(self, pod, namespace):
        metadata, image = pod["metadata"], pod["spec"]["containers"][0]["image"]
        key = namespace, metadata["labels"]["ray.io/cluster"]
        is_head = metadata["labels"]["ray.io/node-type"] == "head"
        if "deletionTimestamp" in metadata:
            if is_head and key in self.heads:
                self.heads.pop(key).__exit__()
            if namespace not in self.stuck:
                self.kubernetes.patch("pods", pod, metadata={"finalizers": []})
        elif not pod["status"].get("conditions"):
            status = {"conditions": [{"type": "PodScheduled", "status": "True"}]}
            if pod["spec"].get("nodeSelector"):
                status["conditions"][0].update(status="False", reason="Unschedulable", message=NO_NODE)
            elif image not in ("ray", "fake"):
                waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
                status["containerStatuses"] = [{"name": "ray", "image": image, "state": {"waiting": waiting}}]
            else:
                if is_head:
                    self._start_head(key, image)
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            self.kubernetes.patch("pods", pod, status=status)

    def _start_head(self, key, image):
        namespace, name = key
        cluster = self.kubernetes.get("rayclusters", namespace, name)
        if cluster is None or key in self.heads:
            return
        auth = cluster["spec"].get("authOptions", {})
        given = auth.get("secretName") and self.kubernetes.get("secrets", namespace, auth["secretName"])
        token = base64.b64decode(given["data"]["auth_token"]).decode() if given else secrets.token_hex(16)
        head = RayCluster(self.folder / name, **self.ray_options) if image == "ray" else _FakeHead(token)
        self.heads[key] = head.__enter__()
        if auth.get("mode") == "token" and not given:
            secret = {"metadata": _owned_by("RayCluster", cluster, name), "stringData": {"auth_token": head.token}}
            self.kubernetes.create("secrets", namespace, secret)
