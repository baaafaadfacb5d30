"""What a device must say about itself."""

import os
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, ClassVar

from airflow_provider_rayxla.devices.network import interface_with
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.shape import Shape

if TYPE_CHECKING:
    from airflow_provider_rayxla.store.backends.storage import Storage

# Once torch-xla is installed, every Lightning Trainer asks Google's metadata host about TPUs unless these are set.
# They belong in training processes only, because Ray reads the second one too.
NOT_A_TPU = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}

# The resources that Ray Train grants only together with a switch of its `ScalingConfig`.
_SWITCHES = {"GPU": "use_gpu", "TPU": "use_tpu"}


def unless_set(variables: dict[str, str]) -> dict[str, str]:
    """Defaults: those of `variables` that the node's image and the job's `runtime_env` do not set."""
    return {name: value for name, value in variables.items() if not os.environ.get(name)}


class GradientPath(Enum):
    """Where the workers' gradients are averaged."""

    HOST = "on the host, over gloo"
    COLLECTIVE = "in an XLA all-reduce"
    MESH = "in one SPMD mesh over all workers"
    NATIVE = "in PyTorch's own DDP or FSDP"


@dataclass(frozen=True)
class Worker:
    """A Ray Train worker. `accelerator_ids` is what Ray assigned to it, by resource name."""

    rank: int
    local_rank: int = 0
    node_rank: int = 0
    host: str = "127.0.0.1"
    accelerator_ids: dict[str, list[str]] = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=dict)
    node_id: str = ""


@dataclass(frozen=True)
class Group:
    """All workers of a run, by rank. `ports` are free on rank 0's host; the first is the process group's.

    An `independent` group has one worker and can have no more, as in prediction.
    """

    workers: tuple[Worker, ...]
    ports: tuple[int, ...] = (0, 0, 0)
    devices_per_worker: int = 1
    run_id: str = "rayxla"
    compile_cache: str | None = None
    scaling: Json = field(default_factory=dict)
    independent: bool = False

    def on_node_of(self, rank: int) -> list[Worker]:
        node = self.workers[rank].node_rank
        return sorted((worker for worker in self.workers if worker.node_rank == node), key=lambda w: w.local_rank)

    @property
    def num_nodes(self) -> int:
        return len({worker.node_rank for worker in self.workers})

    @property
    def shared_hosts(self) -> list[str]:
        """The hosts that have more than one worker."""
        return [worker.host for worker in self.workers if worker.local_rank == 1]


class Device:
    name: ClassVar[str]
    xla: ClassVar[bool] = True
    process_group: ClassVar[str] = "gloo"
    packages: ClassVar[tuple[str, ...]] = ("torch", "lightning", "torch-xla")
    # Ray's name for the accelerator.
    resource: ClassVar[str | None] = None
    # The variables that tell this device's libraries which network interface reaches the other nodes.
    interface_variables: ClassVar[tuple[str, ...]] = ("GLOO_SOCKET_IFNAME",)
    # Whether a killed worker's chips stay busy for seconds after Ray has given them to the next one.
    released_late: ClassVar[bool] = False
    # How far a result in float32 may be from the host's, relative to the largest value of its tensor.
    tolerance: ClassVar[float] = 1e-4

    def complete(self, shape: Shape) -> Shape:
        """`shape` with this device's defaults filled in, or a `ConfigurationError` if it cannot work."""
        if own := {"num_workers", "resources_per_worker"} & set(shape.scaling_kwargs):
            raise ConfigurationError(f"Pass {min(own)} as an argument of its own, not in scaling_kwargs.")
        for resource, switch in _SWITCHES.items():
            needed = resource == self.resource
            if shape.scaling_kwargs.get(switch, needed) != needed:
                raise ConfigurationError(f"{switch} contradicts device={self.name!r}. Take it out of scaling_kwargs.")
            if shape.resources_per_worker.get(resource) and not needed:
                raise ConfigurationError(
                    f"device={self.name!r} uses no {resource}. Change device, or take it out of resources_per_worker."
                )
        shape = replace(shape, devices_per_worker=shape.devices_per_worker or self.default_devices(shape))
        self.validate(shape)
        return shape

    def complete_independent(self, shape: Shape) -> Shape:
        """`complete`, for workers that each run on their own."""
        # This comes first. For a wrong number of workers, `complete` would give advice that is meant for training.
        self.validate_independent(shape)
        return self.complete(shape)

    def default_devices(self, shape: Shape) -> int:
        return 1

    def validate(self, shape: Shape) -> None:
        """Raise `ConfigurationError` for a completed shape that cannot work."""

    def validate_independent(self, shape: Shape) -> None:
        """Raise `ConfigurationError` if the workers of a shape, not yet completed, cannot each run on their own."""

    def resources(self, shape: Shape) -> dict[str, float]:
        """The Ray resources of one worker, before the user's own."""
        return {"CPU": 1}

    def scaling(self, shape: Shape) -> Json:
        """The keywords of Ray's `ScalingConfig`."""
        resources = {**self.resources(shape), **shape.resources_per_worker}
        switches = {switch: True for resource, switch in _SWITCHES.items() if resource == self.resource}
        return {"num_workers": shape.num_workers, "resources_per_worker": resources, **switches, **shape.scaling_kwargs}

    def held_by(self, worker: Worker) -> list[str]:
        """The ids of the accelerators that Ray gave a worker."""
        return worker.accelerator_ids.get(self.resource, []) if self.resource else []

    def count_held(self, group: Group, advice: str) -> int:
        """How many accelerators each worker holds. `advice` says how to ask for them, in case a worker has none."""
        if empty := [worker.rank for worker in group.workers if not self.held_by(worker)]:
            raise ConfigurationError(f"Ray gave no {self.resource} to rank {name_some(empty)}. {advice}")
        return len(self.held_by(group.workers[0]))

    def devices_of(self, worker: Worker) -> int:
        """How many devices a worker drives when `devices_per_worker` is not given."""
        return 1

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        raise NotImplementedError

    def watch_compile_cache(self, storage: "Storage", group: Group, rank: int) -> None:
        """Start what `group.compile_cache` needs in the background. Called in a worker, once it has its variables."""

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        """The variables of one worker, or a `ConfigurationError` if the group cannot work.

        Called in that worker's own process, before torch-xla is imported.
        """
        worker = group.workers[rank]
        # Left alone, gloo follows the host's name, often to loopback, and NCCL may take a container bridge.
        interface = interface_with(worker.host) if group.num_nodes > 1 else None
        return {
            **(unless_set(dict.fromkeys(self.interface_variables, interface)) if interface else {}),
            "RANK": str(rank),
            "WORLD_SIZE": str(len(group.workers)),
            "LOCAL_RANK": str(worker.local_rank),
            "LOCAL_WORLD_SIZE": str(len(group.on_node_of(rank))),
            "NODE_RANK": str(worker.node_rank),
            "MASTER_ADDR": group.workers[0].host,
            "MASTER_PORT": str(group.ports[0]),
        }
