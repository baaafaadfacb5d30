"""A worker that is a group of its own, in a plain Ray actor.

Ray Train would start three more processes one after another, which takes longer than a small evaluation does.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.failures import root_cause
from airflow_provider_rayxla.cluster.runtime.worker_main import worker_main
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.devices.neuron_cache import compile_cache_of
from airflow_provider_rayxla.devices.versions import installed
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.shape import Shape


def actor_options(shape: Shape) -> Json:
    """What a training worker of this shape asks Ray for, as the options of an actor."""
    scaling = get_device(shape.device).scaling(shape)
    resources = dict(scaling["resources_per_worker"])
    options = {
        key: resources.pop(name)
        for key, name in (("num_cpus", "CPU"), ("num_gpus", "GPU"), ("memory", "memory"))
        if name in resources
    }
    if kind := scaling.get("accelerator_type"):
        options["accelerator_type"] = kind
    return {**options, "resources": resources}


def assign(shape: Shape, root: str) -> None:
    """Make this actor the only worker of a group. `root` is the store's."""
    host, device = ray.util.get_node_ip_address(), get_device(shape.device)
    worker = Worker(
        0,
        host=host,
        accelerator_ids=ray.get_runtime_context().get_accelerator_ids(),
        versions=installed(device.packages),
    )
    devices = shape.devices_per_worker or 1
    group = Group((worker,), process.free_ports(host), devices, compile_cache=compile_cache_of(root), independent=True)
    process.assign(shape.device, group, 0)


class LoneWorker:
    def run(self, shape: Shape, root: str, config: Json) -> None:
        assign(shape, root)
        # As under Ray Train, the work stays off the main thread. There, Ray turns SIGTERM into an exception, which
        # would be reported as the user's, and Lightning would install signal handlers.
        ThreadPoolExecutor(1).submit(worker_main, config).result()


def run(driver: Driver, shape: Shape, config: Json, max_failures: int) -> None:
    """Call `worker_main(config)` in an actor, and in a new one if that is lost."""
    kind: Any = ray.remote(LoneWorker).options(**actor_options(shape))
    for losses in range(max_failures + 1):
        actor = kind.remote()
        try:
            ray.get(actor.run.remote(shape, driver.store.root, config))
            return
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            if losses == max_failures:
                raise
            config["mailbox"].post.remote(-1, "lost", root_cause(error).to_json())
