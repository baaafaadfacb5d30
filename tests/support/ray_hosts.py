"""A local Ray cluster whose nodes are hosts of their own."""

import subprocess
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.local.ray import HEAD, RayCluster
from tests.support.network import Host, Network

# These confine Ray and gloo to loopback. A host is confined by having no route out.
_LOOPBACK_ONLY = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")


class RayOnHosts(RayCluster):
    """The head is a host too, and has no CPUs for work unless `cpus` says so."""

    def __init__(self, folder: str | Path, network: Network, *, cpus: int = 0, **options: Any) -> None:
        self.network = network
        self.hosts = {HEAD: network.add_host()}
        super().__init__(folder, cpus=cpus, ip=self.hosts[HEAD].address, **options)
        network.publish(self.hosts[HEAD], self._dashboard_port)

    def _on(self, host: Host) -> list[str]:
        temporary = self._short_folder() / "tmp"
        unset = [f"--unset={name}" for name in _LOOPBACK_ONLY]
        return [*self.network.on(host, temporary), "env", *unset, f"RAYXLA_CACHE_DIR={temporary}/node-cache"]

    def _start_node(self, name: str, ip: str, cpus: int, *options: str) -> None:
        command = self._node_command(ip, cpus, self._short_folder() / "tmp", *options)
        self._spawn(name, [*self._on(self.hosts[name]), *command], self._node_env)

    def add_nodes(self, *names: str, cpus: int) -> None:
        """Start each on a new host, and return once the head knows them all."""
        for name in names:
            host = self.hosts[name] = self.network.add_host()
            self._start_node(name, host.address, cpus, f"--address={self.address}")
        self._wait(lambda: all(map(self.node_id, names)), f"{', '.join(names)} to join")

    def node_id(self, name: str) -> str | None:
        """None unless the head takes the node for alive."""
        alive = {node["node_ip"]: node["node_id"] for node in self._nodes() if node["state"] == "ALIVE"}
        return alive.get(self.hosts[name].address)

    def kill_node(self, name: str = HEAD) -> None:
        """Send SIGKILL to all of one node. `launch` and `wait_until_ready` bring up a new head."""
        self._kill(name)

    def drain(self, name: str, seconds: int) -> None:
        """Give the notice that a cloud's agent gives before it takes a node away."""
        options = {
            "address": self.address,
            "node-id": self.node_id(name),
            "reason": "DRAIN_NODE_REASON_PREEMPTION",
            "reason-message": "preempted",
            "deadline-remaining-seconds": seconds,
        }
        command = [self.python, "-m", "ray.scripts.scripts", "drain-node", *(f"--{k}={v}" for k, v in options.items())]
        subprocess.run([*self._on(self.hosts[HEAD]), *command], env=self._node_env, check=True, capture_output=True)
