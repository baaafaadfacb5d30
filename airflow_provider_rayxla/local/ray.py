"""A local Ray cluster with token authentication."""

import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, http_client, isolated_env, try_get
from airflow_provider_rayxla.local.process import Service, ServiceError

HEAD = "ray"

_STARTS = 3
# The raylet gives its agent 15 s to start, and the client server gives the node 30 s. A busy machine can exceed both.
_TOO_SLOW = ("timed out during startup", "Timed out waiting for node info")

_TUNING = {
    # Ray would start one Python process per logical CPU, of which there are more than real ones.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    # Ray lowers its workers' priority, and on a small machine they would then starve beside anything else.
    "RAY_worker_niceness": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    # The dashboard starts ten interpreters, which takes a while on a small, busy machine.
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
    # Under `uv run`, Ray would build a new environment for every worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class RayCluster(Service):
    """A head with `cpus` logical CPUs, which runs jobs with `python`.

    `env` is added to the environment of the nodes, and so of every job. The addresses and the token last as long as
    this object, across `kill` and `start`.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        env: Mapping[str, str] | None = None,
        cpus: int = 8,
        python: str | Path | None = None,
        object_store_bytes: int = 1 << 30,
        ip: str = LOOPBACK,
    ) -> None:
        super().__init__(folder)
        self.python = str(python or sys.executable)
        self.token = secrets.token_hex(32)
        self._gcs_port, self._dashboard_port = free_port(), free_port()
        self._ip = ip
        self.address = f"{ip}:{self._gcs_port}"
        self.url = f"http://{LOOPBACK}:{self._dashboard_port}"
        self.api = http_client(self.url)
        self.api.headers["Authorization"] = f"Bearer {self.token}"
        self._cpus = cpus
        self._object_store_bytes = object_store_bytes
        self._node_env = {
            **isolated_env(self.folder, self.python),
            **_TUNING,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            # Ray Train's own actors would otherwise search the machine for a cluster, and fail where it has two.
            "RAY_API_SERVER_ADDRESS": f"http://{ip}:{self._dashboard_port}",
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
        options = [
            *("--head", f"--port={self._gcs_port}", "--include-dashboard=true"),
            *(f"--dashboard-host={self._ip}", f"--dashboard-port={self._dashboard_port}"),
            f"--ray-client-server-port={free_port()}",
        ]
        self._start_node(HEAD, self._ip, self._cpus, *options)

    def _start_node(self, name: str, ip: str, cpus: int, *options: str) -> None:
        self._spawn(name, self._node_command(ip, cpus, self._short_folder(), *options), self._node_env)

    def _node_command(self, ip: str, cpus: int, folder: Path, *options: str) -> list[str]:
        return [
            *(self.python, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options),
            f"--node-ip-address={ip}",
            f"--dashboard-agent-listen-port={free_port()}",
            # Ray's fixed range of worker ports would collide with any other cluster on this machine.
            *("--min-worker-port=0", "--max-worker-port=0"),
            f"--num-cpus={cpus}",
            f"--object-store-memory={self._object_store_bytes}",
            f"--temp-dir={folder}",
        ]

    def wait_until_ready(self) -> None:
        for start in range(1, _STARTS + 1):
            try:
                self._wait(self._agent_answers, f"Ray to answer at {self.url}")
                return
            except ServiceError as error:
                if start == _STARTS or not any(sign in str(error) for sign in _TOO_SLOW):
                    raise
            self._kill(HEAD)
            self.launch()

    def _agent_answers(self) -> bool:
        # The node's agent lists its logs and runs its jobs, and comes up after the dashboard does.
        return any(try_get(self.api, f"/api/v0/logs?node_id={node['node_id']}") for node in self._nodes())

    def _nodes(self) -> list[dict[str, Any]]:
        reply = try_get(self.api, "/api/v0/nodes")
        return list(reply["data"]["result"]["result"]) if reply else []
