"""The Ray Train backend. It runs in Ray's controller, and imports no torch there."""

import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from airflow_provider_rayxla.devices import DEVICES, get_device
from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.devices.versions import describe_untested, installed, untested
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.upstream import private_names


def _introduce(device: str) -> tuple[Worker, tuple[int, ...]]:
    context = ray.train.get_context()
    worker = Worker(
        rank=context.get_world_rank(),
        local_rank=context.get_local_rank(),
        node_rank=context.get_node_rank(),
        host=ray.util.get_node_ip_address(),
        accelerator_ids=ray.get_runtime_context().get_accelerator_ids(),
        versions=installed(get_device(device).packages),
        node_id=ray.get_runtime_context().get_node_id(),
    )
    return worker, process.free_ports(worker.host) if worker.rank == 0 else ()


def _assign(device: str, group: Group) -> None:
    process.assign(device, group, ray.train.get_context().get_world_rank())


class _Backend(Backend):
    """Tells each worker its place in the group, and does nothing else.

    Ray retries a failing backend without limit, so all that can fail is left to `process.start`, which runs as part of
    the training function.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        config: WorkerConfig = backend_config
        replies = sorted(worker_group.execute(_introduce, config.device), key=lambda reply: reply[0].rank)
        workers = tuple(worker for worker, _ in replies)
        group = Group(
            workers=workers,
            ports=replies[0][1],
            devices_per_worker=config.devices_per_worker or get_device(config.device).devices_of(workers[0]),
            run_id=secrets.token_hex(8),
            compile_cache=config.compile_cache,
        )
        worker_group.execute(_assign, config.device, replace(group, scaling=config.scaling))


def _untested_here() -> dict[str, str]:
    place = process.current()
    return untested(place.device, place.group.workers[place.rank].versions)


@contextmanager
def _names_checked() -> Iterator[None]:
    """Check the private names of every untested library, Ray included. `process.start` raises what is found."""
    place = process.current()
    if not place.problem and (libraries := _untested_here()):
        # A library that cannot be imported at all fails again in the training function, which reports it.
        with suppress(Exception), process.importing():
            try:
                private_names.require(libraries, place.device)
            except RayXLAError as error:
                place.problem = error
    yield


@dataclass
class WorkerConfig(BackendConfig):
    """The backend for any device. The training function must call `process.start` first."""

    device: str
    devices_per_worker: int | None = None
    compile_cache: str | None = None
    scaling: Json = field(default_factory=dict)

    # `TorchTrainer` reads this, and would pick Ray's own TPU backend if it were empty.
    backend = "gloo"

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend

    @property
    def train_func_context(self) -> Any:
        return _names_checked


@contextmanager
def _started() -> Iterator[None]:
    if process.current().rank == 0 and (versions := _untested_here()):
        warnings.warn(describe_untested(versions), stacklevel=1)
    with _names_checked():
        process.start()
        yield


@dataclass
class XLAConfig(WorkerConfig):
    """The `torch_config` of a `TorchTrainer` whose workers use an XLA device.

    `device` is `xla-cpu`, `tpu` or `neuron`. `devices_per_worker` defaults to the accelerators that Ray gives a
    worker, and to 1 on `xla-cpu`. `compile_cache` is a folder or S3 prefix for Neuron's compiled graphs.
    """

    def __post_init__(self) -> None:
        if not get_device(self.device).xla:
            names = ", ".join(name for name, device in DEVICES.items() if device.xla)
            raise ConfigurationError(f"XLAConfig takes {names}. For {self.device!r}, use Ray's own TorchConfig.")
        if self.devices_per_worker is not None and self.devices_per_worker < 1:
            raise ConfigurationError(f"devices_per_worker is {self.devices_per_worker}, but must be at least 1.")

    @property
    def train_func_context(self) -> Any:
        return _started
