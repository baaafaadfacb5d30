"""What a device must say about itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import ClassVar

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.specs import Json, Shape

# Once torch-xla is installed, every Lightning Trainer asks Google's metadata host about TPUs unless these are set.
# They belong in training processes only, because Ray reads the second one too.
NOT_A_TPU = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}


class GradientPath(Enum):
    """Where the workers' gradients meet."""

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


@dataclass(frozen=True)
class Group:
    """All workers of a run, by rank. `ports` are free on rank 0's host; the first is the process group's."""

    workers: tuple[Worker, ...]
    ports: tuple[int, ...] = (0, 0, 0)
    devices_per_worker: int = 1
    run_id: str = "rayxla"
    compile_cache: str | None = None
    scaling: Json = field(default_factory=dict)

    def on_node_of(self, rank: int) -> list[Worker]:
        node = self.workers[rank].node_rank
        return sorted((worker for worker in self.workers if worker.node_rank == node), key=lambda w: w.local_rank)


class Device:
    name: ClassVar[str]
    xla: ClassVar[bool] = True
    process_group: ClassVar[str] = "gloo"
    packages: ClassVar[tuple[str, ...]] = ("torch", "lightning", "torch-xla")

    def complete(self, shape: Shape) -> Shape:
        """`shape` with this device's defaults filled in, or a `ConfigurationError` if it cannot work."""
        if own := {"num_workers", "resources_per_worker"} & set(shape.scaling_kwargs):
            raise ConfigurationError(f"Pass {min(own)} as an argument of its own, not in scaling_kwargs.")
        shape = replace(shape, devices_per_worker=shape.devices_per_worker or self.default_devices(shape))
        self.validate(shape)
        return shape

    def default_devices(self, shape: Shape) -> int:
        return 1

    def validate(self, shape: Shape) -> None:
        """Raise `ConfigurationError` for a completed shape that cannot work."""

    def resources(self, shape: Shape) -> dict[str, float]:
        """The Ray resources of one worker, before the user's own."""
        return {"CPU": 1}

    def scaling(self, shape: Shape) -> Json:
        """The keywords of Ray's `ScalingConfig`."""
        resources = {**self.resources(shape), **shape.resources_per_worker}
        return {"num_workers": shape.num_workers, "resources_per_worker": resources, **shape.scaling_kwargs}

    def devices_of(self, worker: Worker) -> int:
        """How many devices a worker drives when `devices_per_worker` is not given."""
        return 1

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        raise NotImplementedError

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        """The variables of one worker. They are set before torch-xla is imported."""
        worker = group.workers[rank]
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(group.workers)),
            "LOCAL_RANK": str(worker.local_rank),
            "LOCAL_WORLD_SIZE": str(len(group.on_node_of(rank))),
            "NODE_RANK": str(worker.node_rank),
            "MASTER_ADDR": group.workers[0].host,
            "MASTER_PORT": str(group.ports[0]),
        }
