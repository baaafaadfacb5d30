"""A real Kubernetes API on loopback: etcd, the API server, the garbage collector and quotas. It has no node."""

import json
import secrets
import shutil
import ssl

import httpx
import trustme

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, isolated_env, try_get
from airflow_provider_rayxla.local.process import Service
from tests.support.proxy import Proxy

_GROUPS = {
    **dict.fromkeys(("rayjobs", "rayclusters"), "/apis/ray.io/v1"),
    **dict.fromkeys(("roles", "rolebindings"), "/apis/rbac.authorization.k8s.io/v1"),
    "customresourcedefinitions": "/apis/apiextensions.k8s.io/v1",
}


def can_run_kubernetes():
    return all(map(shutil.which, ("etcd", "kube-apiserver", "kube-controller-manager")))


def _path(plural, namespace=None, name=None):
    scope = ["namespaces", namespace] if namespace else []
    return "/".join(filter(None, [_GROUPS.get(plural, "/api/v1"), *scope, plural, name]))


class Kubernetes(Service):
    """The user `admin` may do anything, and `airflow` what a test grants."""

    def __init__(self, folder):
        super().__init__(folder)
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "airflow")}
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        authority = trustme.CA()
        certificate = authority.issue_cert(LOOPBACK)
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "server.pem")
        certificate.private_key_pem.write_to_path(self.folder / "key.pem")
        self.tls = ssl.create_default_context(cafile=self.folder / "ca.pem")
        headers = {"Authorization": f"Bearer {self.tokens['admin']}"}
        self.api = httpx.Client(base_url=self.url, verify=self.tls, headers=headers, trust_env=False, timeout=60)

    def launch(self):
        env, clients, peers = isolated_env(self.folder), *(f"http://{LOOPBACK}:{free_port()}" for _ in range(2))
        users = f"{self.tokens['admin']},admin,1,system:masters\n{self.tokens['airflow']},airflow,2\n"
        (self.folder / "users.csv").write_text(users)
        etcd = [
            *("etcd", "--data-dir=etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        ]
        server = [
            *("kube-apiserver", f"--etcd-servers={clients}", f"--secure-port={self.port}", "--cert-dir=."),
            *(f"--bind-address={LOOPBACK}", f"--advertise-address={LOOPBACK}", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=server.pem", "--tls-private-key-file=key.pem"),
            *("--token-auth-file=users.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
            *(f"--service-account-issuer={self.url}", "--disable-admission-plugins=ServiceAccount"),
        ]
        self._spawn("etcd", etcd, env)
        self._spawn("kube-apiserver", server, env)

    def wait_until_ready(self):
        role = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/system:basic-user"
        self._wait(lambda: try_get(self.api, role) and self.get("namespaces", None, "default"), "the API server")

    def install(self, definitions):
        """The controllers come last, since they look for new kinds only twice a minute."""
        for definition in definitions:
            self.create("customresourcedefinitions", None, definition)
        group, count = _GROUPS["rayjobs"], 2 * len(definitions)
        self._wait(lambda: len((try_get(self.api, group) or {}).get("resources", ())) == count, "the new kinds")
        (self.folder / "admin.json").write_text(json.dumps(self.kubeconfig("admin")))
        options = ["--kubeconfig=admin.json", "--secure-port=0", "--leader-elect=false"]
        command = ["kube-controller-manager", *options, "--controllers=garbagecollector,resourcequota"]
        self._spawn("controllers", command, isolated_env(self.folder))

    def kubeconfig(self, user, url=None):
        server = {"server": url or self.url, "certificate-authority": str(self.folder / "ca.pem")}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": user, "user": {"token": self.tokens.get(user, "unknown")}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
            "current-context": "local",
        }

    def connection(self, user="airflow", url=None, **extra):
        return {"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(self.kubeconfig(user, url)), **extra}}

    def new_namespace(self, rules):
        """In which `airflow` has the rights of `rules`."""
        name, metadata = f"ml-{secrets.token_hex(4)}", {"name": "airflow"}
        self.create("namespaces", None, {"metadata": {"name": name}})
        self.create("roles", name, {"metadata": metadata, "rules": rules})
        binding = {"roleRef": {"kind": "Role", **metadata}, "subjects": [{"kind": "User", **metadata}]}
        self.create("rolebindings", name, {"metadata": metadata, **binding})
        return name

    def all(self, plural, namespace=None):
        return self.api.get(_path(plural, namespace)).raise_for_status().json()["items"]

    def get(self, plural, namespace, name):
        return try_get(self.api, _path(plural, namespace, name))

    def create(self, plural, namespace, body):
        return self.api.post(_path(plural, namespace), json=body).raise_for_status().json()

    def patch(self, plural, found, **changes):
        path = _path(plural, found["metadata"]["namespace"], found["metadata"]["name"])
        headers = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(path + "/status" * ("status" in changes), json=changes, headers=headers).raise_for_status()

    def delete(self, plural, found):
        self.api.delete(_path(plural, found["metadata"]["namespace"], found["metadata"]["name"]))

    def contents(self, namespace):
        kinds = ("rayjobs", "rayclusters", "pods")
        return [f"{plural}/{one['metadata']['name']}" for plural in kinds for one in self.all(plural, namespace)]


class KubernetesProxy(Proxy):
    def __init__(self, kubernetes):
        super().__init__(kubernetes.url)
        self.api = kubernetes.api

    def forward(self, method, path, body, headers):
        reply = self.api.request(method, path, content=body, headers=headers)
        return reply.status_code, reply.content, [("Content-Type", reply.headers["Content-Type"])]
