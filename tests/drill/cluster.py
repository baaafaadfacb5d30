"""A local Ray cluster whose nodes come and go."""

from pathlib import Path

from airflow_provider_rayxla.local.isolation import free_port
from airflow_provider_rayxla.local.ray import HEAD, RayCluster


class ClusterOfNodes(RayCluster):
    def add_node(self, name, cpus):
        """Start a worker node, and return once the head knows it."""
        known = {node["node_id"] for node in self._nodes()}
        script = Path(__file__).with_name("ray_node.py")
        self._spawn(name, [self.python, "-P", script, self.address, str(cpus), str(free_port())], self._node_env)
        self._wait(lambda: {node["node_id"] for node in self._nodes()} - known, f"{name} to join")

    def kill_node(self, name=HEAD):
        """Send SIGKILL to all of one node. `launch` and `wait_until_ready` bring up a new head."""
        self._kill(name)
