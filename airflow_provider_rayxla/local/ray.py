"""A local Ray cluster with token authentication."""

import secrets
import sys
from collections.abc import Mapping
from pathlib import Path

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, http_client, isolated_env, try_get
from airflow_provider_rayxla.local.process import Service

_TUNING = {
    # Ray would start one Python process per logical CPU, of which there are more than real ones.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    # The dashboard starts ten interpreters, which takes a while on a small, busy machine.
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
    # Under `uv run`, Ray would build a new environment for every worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class RayCluster(Service):
    """A head and `worker_nodes` more nodes, each with `cpus` logical CPUs, that run jobs with `python`.

    `env` is added to the environment of every node, and so of every job. The addresses and the token last as long as
    this object, across `kill` and `start`.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        env: Mapping[str, str] | None = None,
        cpus: int = 8,
        worker_nodes: int = 0,
        python: str | Path | None = None,
        object_store_bytes: int = 1 << 30,
    ) -> None:
        super().__init__(folder)
        self.python = str(python or sys.executable)
        self.token = secrets.token_hex(32)
        self._gcs_port, self._dashboard_port = free_port(), free_port()
        self.address = f"{LOOPBACK}:{self._gcs_port}"
        self.url = f"http://{LOOPBACK}:{self._dashboard_port}"
        self.api = http_client(self.url)
        self.api.headers["Authorization"] = f"Bearer {self.token}"
        self._cpus = cpus
        self._worker_nodes = worker_nodes
        self._object_store_bytes = object_store_bytes
        self._node_env = {
            **isolated_env(self.folder, self.python),
            **_TUNING,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            **(env or {}),
        }

    @property
    def env(self) -> dict[str, str]:
        """The whole environment for a driver in another process, whose `ray.init()` then joins this cluster."""
        return {**self._node_env, "RAY_ADDRESS": self.address}

    def job_ids(self) -> list[str]:
        """The ids of all the jobs that were submitted to this cluster, oldest first."""
        jobs = [job for job in self.api.get("/api/jobs/").raise_for_status().json() if job["submission_id"]]
        return [job["submission_id"] for job in sorted(jobs, key=lambda job: job["start_time"])]

    def kill(self) -> None:
        """Lose the cluster as in a power cut, with its jobs and its memory of them."""
        self.stop()

    def launch(self) -> None:
        # Without this file the dashboard asks the clouds' metadata addresses where it runs, usage stats or not.
        Path(self._node_env["HOME"], "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._spawn_node(
            "head",
            "--head",
            f"--port={self._gcs_port}",
            f"--dashboard-host={LOOPBACK}",
            f"--dashboard-port={self._dashboard_port}",
            "--include-dashboard=true",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={self._short_folder()}",
        )

    def wait_until_ready(self) -> None:
        self._wait_for_nodes(1)
        for index in range(self._worker_nodes):
            self._spawn_node(f"worker-{index}", f"--address={self.address}")
        self._wait_for_nodes(1 + self._worker_nodes)

    def _spawn_node(self, name: str, *options: str) -> None:
        command = [
            *(self.python, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
            f"--node-ip-address={LOOPBACK}",
            f"--num-cpus={self._cpus}",
            f"--object-store-memory={self._object_store_bytes}",
            f"--dashboard-agent-listen-port={free_port()}",
            # Ray's fixed range of worker ports would collide with any other node on this machine.
            *("--min-worker-port=0", "--max-worker-port=0"),
            *options,
        ]
        self._spawn(f"ray-{name}", command, self._node_env)

    def _wait_for_nodes(self, count: int) -> None:
        def ready() -> bool:
            reply = try_get(self.api, "/api/v0/nodes")
            nodes = reply["data"]["result"]["result"] if reply else []
            alive = [node["node_id"] for node in nodes if node["state"] == "ALIVE"]
            # A node's agent lists its logs and runs its jobs, and comes up after the node does.
            return len(alive) >= count and all(try_get(self.api, f"/api/v0/logs?node_id={node}") for node in alive)

        self._wait(ready, f"{count} Ray node(s) to answer at {self.url}")
