"""The stack under drill: Ray as a head and two nodes, each a host, with a proxy before its dashboard and S3."""

from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.airflow import AirflowInstance
from airflow_provider_rayxla.local.s3 import S3Server
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support import data
from tests.support.network import Network
from tests.support.proxy import Proxy
from tests.support.ray_hosts import RayOnHosts

NODES = ("node-1", "node-2")
NODE_CPUS = 2
FILES, ROWS = 4, 160


class Site(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self):
        self.s3 = self.enter_context(S3Server(self.folder / "s3"))
        stack.create_buckets(self.s3)
        self.storage = Storage(self.s3.client)
        for index in range(FILES):
            data.put(self.s3, f"s3://raw/drill/{index}.csv", data.points(ROWS, index, first_id=ROWS * index))
        s3 = self.enter_context(Proxy(self.s3.endpoint))
        self.network = self.enter_context(Network(self.folder / "hosts", s3.url, self.s3.endpoint))
        env = {**self.s3.credentials_env, "RAY_health_check_period_ms": "1000"}
        self.ray = self.enter_context(RayOnHosts(self.folder / "ray", self.network, env=env))
        self.ray.add_nodes(*NODES, cpus=NODE_CPUS)
        dashboard = self.enter_context(Proxy(self.ray.url))
        self.proxies = {"dashboard": dashboard, "S3": s3}
        self.airflow = self.enter_context(AirflowInstance(self.folder / "airflow", Path(__file__).with_name("dags")))
        stack.add_connections(
            self.airflow,
            SimpleNamespace(**{**vars(self.s3), "endpoint": s3.url, "region": self.s3.region}),
            SimpleNamespace(url=dashboard.url, token=self.ray.token),
        )
        return self

    def listed(self, what):
        """What Ray's state API has of `actors` or `placement_groups`."""
        reply = self.ray.api.get(f"/api/v0/{what}", params={"detail": True, "limit": 10_000})
        return reply.raise_for_status().json()["data"]["result"]["result"]


def descendants():
    """This process's own, with their command lines. A drill looks at no other process, and ends none."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            yield process, process.cmdline() or [""]


def drivers():
    """By job id."""
    return {
        line[-1]: process for process, line in descendants() if line[1:3] == ["-m", "airflow_provider_rayxla.cluster"]
    }
