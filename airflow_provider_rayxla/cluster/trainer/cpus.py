"""How many CPUs a worker may use for `collate` when the task does not say."""

import os

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.shape import Shape

_MOST = 16


def collate_processes(shape: Shape) -> int | None:
    """None for a worker with one CPU, where a thread does as well as a process."""
    place = process.current()
    cpus = shape.resources_per_worker.get("CPU", 1)
    # A TPU or Trainium host serves one run, so its CPUs are the workers' even though Ray was not asked for them.
    if place.device.xla and place.device.resource and "CPU" not in shape.resources_per_worker:
        cpus = len(os.sched_getaffinity(0)) / 2 / len(place.group.on_node_of(place.rank))
    return min(int(cpus), _MOST) if cpus >= 2 else None
