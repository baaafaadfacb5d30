"""This process as one worker of a group: its variables, its process group and its XLA runtime."""

import gc
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Device, GradientPath, Group
from airflow_provider_rayxla.devices.versions import check_versions
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError, ReplicaError
from airflow_provider_rayxla.upstream import private_names

# A rank may wait long for another that compiles or prepares data. Hangs are for `stall_timeout` to end.
COLLECTIVE_TIMEOUT = timedelta(hours=24)


@dataclass
class Place:
    """A worker's position in its group. `problem` is an error from its set-up, which `start` raises."""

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

# How many of the exchanges in `control` this rank has entered. In a hung run, the others wait for the rank with the
# fewest. The count is kept here so that the heartbeat can read it without importing torch.
exchanges_entered = 0


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector during large imports, and exempt their objects from later collections.

    It would otherwise scan them repeatedly, which takes a quarter of the import time and causes pauses between steps.
    """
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
    """Check the libraries' private names, join the process group and start the device. Later calls do nothing."""
    place = current()
    if place.problem:
        raise place.problem
    if not place.started:
        with importing():
            private_names.require(["torch", "lightning", "torchmetrics"], place.device)
            _join_process_group(place)
            if place.device.xla:
                _start_xla(place)
        place.started = True
    return place


def torch_device() -> str:
    """This worker's device in PyTorch, for the devices without XLA."""
    if current().device.process_group != "nccl":
        return "cpu"
    import ray.train.torch  # takes seconds

    return str(ray.train.torch.get_device())


def device_group() -> Any:
    """The group through which PyTorch's DDP and FSDP exchange tensors on the device. Call it outside `solo.alone`."""
    import torch.distributed as dist

    return dist.group.WORLD


def _join_process_group(place: Place) -> None:
    import torch.distributed as dist

    # Its functions keep the default group of the moment of this import. Without one, they look it up in each call.
    import torch.distributed.nn.functional

    if place.device.process_group == "nccl":
        # This comes first, or a `.cuda()` in the user's constructor would use the node's first GPU on every rank.
        torch.cuda.set_device(torch_device())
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


def _check_collective() -> None:
    import torch.distributed as dist

    if current().spans_hosts and dist.get_world_size() > 1:
        raise ConfigurationError(
            "torch.distributed was given an XLA tensor, but on a mesh over several hosts a tensor holds the rows of "
            "all hosts already. Leave the call out, or use self.all_gather, which is right on every device."
        )


def _start_xla(place: Place) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    from airflow_provider_rayxla.upstream import pytorch_xla_fixes, xla_collectives

    private_names.require(["torch-xla"], place.device)
    if place.device.released_late:
        from airflow_provider_rayxla.upstream.ray import wait_for_tpu_chips

        wait_for_tpu_chips()
    if place.spmd:
        xr.use_spmd()
    elif place.gradient_path is GradientPath.COLLECTIVE and place.world_size > 1:
        from airflow_provider_rayxla.upstream.pytorch_xla import start_replication

        start_replication(place.group.workers[place.rank].local_rank, len(place.group.on_node_of(place.rank)))
        if xr.world_size() != place.world_size:
            raise ReplicaError(f"XLA sees {xr.world_size()} replicas, but there are {place.world_size} workers.")
    # The device must exist before any backward pass, even one on the CPU, because autograd counts devices only once.
    torch_xla.device()
    pytorch_xla_fixes.install()
    xla_collectives.register(_check_collective)
    if place.spans_hosts and xr.process_count() != place.world_size:
        raise ReplicaError(
            f"XLA sees {xr.process_count()} hosts, but there are {place.world_size} workers. "
            "Each worker must hold all the devices of its host."
        )
