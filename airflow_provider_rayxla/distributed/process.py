"""This process as one worker of a group: its variables, its process group and its XLA runtime."""

import gc
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Device, GradientPath, Group
from airflow_provider_rayxla.devices.versions import check_versions
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError, ReplicaError

# A rank may wait long for another that compiles or prepares data. Hangs are for `stall_timeout` to end.
COLLECTIVE_TIMEOUT = timedelta(hours=24)


@dataclass
class Place:
    device: Device
    group: Group
    rank: int
    problem: RayXLAError | None = None
    started: bool = False

    @property
    def world_size(self) -> int:
        return len(self.group.workers)

    @property
    def gradient_path(self) -> GradientPath:
        return self.device.gradient_path(self.group.devices_per_worker)

    @property
    def spmd(self) -> bool:
        return self.device.xla and (self.group.devices_per_worker > 1 or self.gradient_path is GradientPath.MESH)

    @property
    def spans_hosts(self) -> bool:
        """Whether a tensor on the device is one global value that all workers share, not this worker's own."""
        return self.gradient_path is GradientPath.MESH and self.world_size > 1


_place: Place | None = None


@contextmanager
def importing() -> Iterator[None]:
    """Around large imports. The garbage collector would walk their objects again and again, for a quarter of the
    time that they take, and later in pauses between steps."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def free_ports(host: str, count: int = 3) -> tuple[int, ...]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((host, 0), family=family)) for _ in range(count)]
        return tuple(server.getsockname()[1] for server in servers)


def assign(device_name: str, group: Group, rank: int) -> None:
    """Set this worker's variables. Must come before anything imports torch-xla, unpickling included."""
    global _place
    _place = Place(get_device(device_name), group, rank)
    try:
        if any(worker.versions for worker in group.workers):
            check_versions(_place.device, {worker.host: worker.versions for worker in group.workers})
        os.environ.update(_place.device.environment(group, rank))
    except RayXLAError as error:
        _place.problem = error


def current() -> Place:
    if _place is None:
        raise ConfigurationError(
            "This process is not an XLA worker. Create the Trainer inside the function of a "
            "TorchTrainer(..., torch_config=XLAConfig(device=...))."
        )
    return _place


def start() -> Place:
    """Join the process group and start the device. Later calls do nothing."""
    place = current()
    if place.problem:
        raise place.problem
    if not place.started:
        with importing():
            _join_process_group(place)
            if place.device.xla:
                _start_xla(place)
        place.started = True
    return place


def _join_process_group(place: Place) -> None:
    import torch.distributed as dist

    if place.device.process_group == "nccl":
        import ray.train.torch
        import torch

        # At once, or a `.cuda()` in the user's constructor would land on the node's first GPU for every rank.
        torch.cuda.set_device(ray.train.torch.get_device())
    group, first = place.group, place.group.workers[0]
    store: dist.Store
    if place.world_size == 1:
        store = dist.HashStore()
    elif first.host in ("127.0.0.1", "::1") or len({(worker.host, worker.node_id) for worker in group.workers}) == 1:
        # On one machine a file will do. A TCP store listens on every address, and asks DNS for its peers' names.
        store = dist.FileStore(str(Path(tempfile.gettempdir(), f"rayxla-group-{group.run_id}")), place.world_size)
    else:
        store = dist.TCPStore(first.host, group.ports[0], place.world_size, place.rank == 0, timedelta(minutes=30))
    store.set_timeout(timedelta(minutes=30))
    dist.init_process_group(
        place.device.process_group,
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=COLLECTIVE_TIMEOUT,
    )


def _start_xla(place: Place) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    if place.device.released_late:
        # Private, but Ray's own backend does the same: after a restart the kernel frees the chips later than Ray does.
        from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready

        wait_for_tpu_vfio_ready()
    if place.spmd:
        xr.use_spmd()
    elif place.gradient_path is GradientPath.COLLECTIVE and place.world_size > 1:
        # Private, but the only way to set up replication in a process that torch-xla did not spawn. It must come
        # before the first `world_size()`, which caches its answer.
        from torch_xla._internal import pjrt

        pjrt.initialize_multiprocess(
            place.group.workers[place.rank].local_rank, len(place.group.on_node_of(place.rank))
        )
        if xr.world_size() != place.world_size:
            raise ReplicaError(f"XLA sees {xr.world_size()} replicas, but there are {place.world_size} workers.")
    # Touched at once: autograd sizes its device queues at the first backward pass, even one on the CPU.
    torch_xla.device()
    import_module("airflow_provider_rayxla.strategies.xla.compatibility").install()
    if place.spans_hosts and xr.process_count() != place.world_size:
        raise ReplicaError(
            f"XLA sees {xr.process_count()} hosts, but there are {place.world_size} workers. "
            "Each worker must hold all the devices of its host."
        )
