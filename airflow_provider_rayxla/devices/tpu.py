"""Google's TPUs: one worker per host, and one SPMD mesh over all chips of a slice."""

import math
import os
import re
from dataclasses import dataclass
from itertools import product

from airflow_provider_rayxla.devices.base import Device, GradientPath, Group, Worker
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.shape import Shape

# Every host of a slice with several hosts has this many chips, and so do most single hosts.
_HOST_CHIPS = 4
# The only amounts of its TPU resource that Ray lets a worker ask for.
_AMOUNTS = (1, 2, 4, 8)
_EXAMPLE = "scaling_kwargs={'accelerator_type': 'TPU-V6E', 'topology': '4x4'}"
_ONE_HOST = "Predict with num_workers=1 on a slice of one host, such as v6e-8 or v4-8, or on another device."


@dataclass(frozen=True)
class Generation:
    """`name` is Ray's. `most_chips` is the size of the largest single host."""

    name: str
    topologies: tuple[str, ...]
    devices_per_chip: int = 1
    most_chips: int = _HOST_CHIPS


def _cubes(*limits: int) -> tuple[str, ...]:
    larger = product(*(range(4, limit + 1, 4) for limit in limits))
    return ("2x2x1", "2x2x2", "2x2x4", "2x4x4", *("x".join(map(str, sides)) for sides in larger))


_GRIDS = ("4x4", "4x8", "8x8", "8x16", "16x16")

# Airflow has no Ray to ask, so these repeat Ray's tables. A test holds the two together.
GENERATIONS = (
    Generation("TPU-V2", _GRIDS, devices_per_chip=2),
    Generation("TPU-V3", ("2x2", *_GRIDS, "16x32", "32x32"), devices_per_chip=2),
    Generation("TPU-V4", _cubes(12, 12, 16)),
    Generation("TPU-V5P", _cubes(16, 16, 24)),
    Generation("TPU-V5LITEPOD", ("1x1", "2x2", "2x4", *_GRIDS), most_chips=8),
    Generation("TPU-V6E", ("1x1", "2x2", "2x4", *_GRIDS), most_chips=8),
    Generation("TPU-V7X", _cubes(16, 24, 24), devices_per_chip=2),
)


def _generation(shape: Shape) -> Generation | None:
    given = shape.scaling_kwargs.get("accelerator_type")
    if given is None:
        return None
    name = re.sub(r"^(TPU-?)?V?", "TPU-V", str(given).strip().upper()).replace("V5E", "V5LITEPOD")
    for generation in GENERATIONS:
        if generation.name == name:
            return generation
    names = ", ".join(generation.name for generation in GENERATIONS)
    raise ConfigurationError(f"accelerator_type is {given!r}, but must be one of {names}. The size goes in topology.")


@dataclass(frozen=True)
class _Slice:
    """`chips` and `devices` are per host."""

    hosts: int
    chips: int
    devices: int


def _slice(shape: Shape) -> _Slice:
    """The hardware that a shape describes. Without a topology it is one host, of the size that was asked for."""
    generation, topology = _generation(shape), shape.scaling_kwargs.get("topology")
    per_chip = generation.devices_per_chip if generation else 1
    if topology is None:
        asked = shape.resources_per_worker.get("TPU") or (shape.devices_per_worker or _HOST_CHIPS * per_chip) / per_chip
        chips = min(math.ceil(asked), generation.most_chips) if generation else math.ceil(asked)
        return _Slice(1, chips, chips * per_chip)
    if generation is None:
        raise ConfigurationError(f"topology needs accelerator_type beside it, as in {_EXAMPLE}.")
    if topology not in generation.topologies:
        raise ConfigurationError(
            f"{generation.name} has no topology {topology!r}. Use one of {name_some(generation.topologies, 8)}."
        )
    total = math.prod(map(int, topology.split("x")))
    chips = total if total <= generation.most_chips else _HOST_CHIPS
    return _Slice(total // chips, chips, chips * per_chip)


def _check_workers(shape: Shape, hosts: int) -> None:
    topology = shape.scaling_kwargs.get("topology")
    if topology is None and shape.num_workers > 1:
        raise ConfigurationError(
            f"A tpu worker is a whole host, so num_workers={shape.num_workers} needs a slice, as in {_EXAMPLE}. "
            "For the chips of one host, use num_workers=1."
        )
    if shape.num_workers != hosts:
        several = " Training over several slices is not supported." if shape.num_workers % hosts == 0 else ""
        raise ConfigurationError(
            f"num_workers is {shape.num_workers}, but topology {topology} has {hosts} host(s) with one worker each. "
            f"Set num_workers={hosts}, or change the topology.{several}"
        )
    if hosts > 1 and shape.scaling_kwargs.get("label_selector"):
        raise ConfigurationError("Ray picks a slice by labels of its own. Take label_selector out of scaling_kwargs.")
    if hosts > 1 and shape.scaling_kwargs.get("placement_strategy") == "STRICT_PACK":
        raise ConfigurationError("A slice does not fit on one node. Take placement_strategy out of scaling_kwargs.")


def _check_host(group: Group) -> None:
    """libtpu waits without limit for every host and slice that the node's variables name, as GKE's do."""
    hosts = [host for host in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if host.strip()]
    workers = len(group.workers)
    if group.independent and len(hosts) > 1:
        raise ConfigurationError(
            f"Ray gave a worker one of a slice's {len(hosts)} hosts (TPU_WORKER_HOSTNAMES), which cannot run on its "
            f"own. {_ONE_HOST}"
        )
    if hosts and len(hosts) != workers:
        raise ConfigurationError(
            f"This host's slice has {len(hosts)} host(s) (TPU_WORKER_HOSTNAMES), but there are {workers} worker(s). "
            f"Set num_workers={len(hosts)}, with the slice's topology and accelerator_type."
        )
    if (slices := os.environ.get("MEGASCALE_NUM_SLICES") or "1") != "1":
        raise ConfigurationError(
            f"This host is set up as one of {slices} slices, but training over several slices is not supported. "
            "Remove the MEGASCALE_ variables from the nodes."
        )


class Tpu(Device):
    name = "tpu"
    resource = "TPU"
    # Matrix products round their inputs to bfloat16 by default.
    tolerance = 3e-2
    released_late = True

    def default_devices(self, shape: Shape) -> int:
        return _slice(shape).devices

    def validate(self, shape: Shape) -> None:
        found = _slice(shape)
        _check_workers(shape, found.hosts)
        asked = self.scaling(shape)["resources_per_worker"]["TPU"]
        if asked not in _AMOUNTS:
            raise ConfigurationError(
                f"A worker cannot hold {asked:g} TPU chips. Ask for 1, 2, 4 or 8, or give the host's topology."
            )
        # With RAY_TPU_RESOURCE_PER_CHIP, a cluster counts devices instead of chips.
        if asked not in (found.chips, found.devices):
            raise ConfigurationError(
                f"resources_per_worker asks for {asked:g} TPU, but a worker must hold its host's {found.chips} chips. "
                "Leave 'TPU' out."
            )
        possible = (found.devices,) if _generation(shape) else (found.chips, 2 * found.chips)
        if shape.devices_per_worker not in possible:
            raise ConfigurationError(
                f"devices_per_worker is {shape.devices_per_worker}, but a worker's {found.chips} chip(s) make "
                f"{found.devices} XLA device(s). Leave devices_per_worker out."
            )
        if shape.strategy == "fsdp" and shape.devices_per_worker == 1:
            raise ConfigurationError("FSDP has nothing to shard over on one TPU device. Use strategy='ddp'.")

    def validate_independent(self, shape: Shape) -> None:
        if (hosts := _slice(shape).hosts) > 1:
            raise ConfigurationError(
                f"Topology {shape.scaling_kwargs['topology']} has {hosts} hosts that can only run together, but "
                f"prediction's workers each run on their own. {_ONE_HOST}"
            )
        if shape.num_workers > 1:
            raise ConfigurationError(
                f"num_workers is {shape.num_workers}, but a tpu worker is a whole host. {_ONE_HOST}"
            )

    def resources(self, shape: Shape) -> dict[str, float]:
        return {"CPU": 1, "TPU": _slice(shape).chips}

    def scaling(self, shape: Shape) -> Json:
        # Ray accepts other spellings, but then waits for a node that advertises exactly that one.
        generation = _generation(shape)
        return {**super().scaling(shape), **({"accelerator_type": generation.name} if generation else {})}

    def devices_of(self, worker: Worker) -> int:
        """The worker's chips. Where a chip is two devices the mesh has them all, as it is sized by the runtime."""
        return len(self.held_by(worker)) or 1

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        return GradientPath.MESH

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        # A host's place in its slice is left to libtpu, which reads GKE's variables or the VM's metadata.
        chips = self._check_group(group)
        own = {"PJRT_DEVICE": "TPU"}
        masked = bool(os.environ.get("TPU_VISIBLE_CHIPS"))
        if len(group.workers) > 1 or not masked:
            _check_host(group)
        elif chips == _HOST_CHIPS:
            # Ray masks a host's other chips, but narrows the bounds to match only for one chip or two.
            own |= {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1", "TPU_HOST_BOUNDS": "1,1,1"}
        return {**super().environment(group, rank), **own}

    def _check_group(self, group: Group) -> int:
        advice = "Pass use_tpu=True and resources_per_worker={'TPU': <the chips of one host>} to ScalingConfig."
        chips = self.count_held(group, advice)
        if group.shared_hosts:
            raise ConfigurationError(
                f"A TPU mesh takes one worker per host, but several are on {name_some(group.shared_hosts)}. "
                f"Set num_workers to the number of hosts. {advice}"
            )
        if len(group.workers) > 1 and chips < _HOST_CHIPS:
            raise ConfigurationError(f"Ray cuts a worker with {chips} chip(s) off from the rest of its slice. {advice}")
        if group.devices_per_worker not in (chips, 2 * chips):
            raise ConfigurationError(
                f"devices_per_worker is {group.devices_per_worker}, but each worker holds {chips} chip(s) and drives "
                "all of them. Leave devices_per_worker out."
            )
        return chips
