"""One worker node of a cluster on loopback: `ray_node.py <GCS address> <CPUs> <agent port>`. Run as a script."""

import signal
import sys

# Private, but `ray start` adds no node to a cluster that is confined to loopback. Ray's own `cluster_utils` does this.
from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cpus, agent_port = sys.argv[1:]
    settings = RayParams(
        gcs_address=address,
        node_ip_address=address.rpartition(":")[0],
        num_cpus=int(cpus),
        object_store_memory=256 << 20,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=int(agent_port),
        # The nodes share one folder of logs, and the head's monitor reads it.
        include_log_monitor=False,
    )
    node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    print(f"Started node {node.node_id}", flush=True)
    signal.pause()
