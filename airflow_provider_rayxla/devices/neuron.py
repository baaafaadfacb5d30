"""AWS Trainium: one worker per core with an XLA all-reduce, or one worker per node in an SPMD mesh."""

import logging
import os
import threading
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_provider_rayxla.devices.base import NOT_A_TPU, Device, GradientPath, Group, Worker, unless_set
from airflow_provider_rayxla.devices.neuron_cache import CompileLocks
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.shape import Shape

if TYPE_CHECKING:
    from airflow_provider_rayxla.store.backends.storage import Storage

_log = logging.getLogger(__name__)

# Neuron's collectives run on these parts of a node (4 only on Trn2), and on multiples of the smallest full node.
_PARTS = (1, 2, 4, 8, 16)
_NODE = 32

_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_NODE_SIZES = "2 on trn1.2xlarge, 32 on trn1.32xlarge, 64 on trn2.48xlarge"


def _check_counts(workers: int, cores: int) -> None:
    total = workers * cores
    if total not in _PARTS and total % _NODE:
        raise ConfigurationError(
            f"Neuron cannot connect {total} cores ({workers} worker(s) with {cores} each). Change num_workers or "
            f"devices_per_worker to make 1, 2, 4 (Trn2 only), 8, 16 or a multiple of {_NODE}."
        )
    if workers > 1 and cores > 1 and cores % _NODE:
        raise ConfigurationError(
            f"Several workers with {cores} cores each cannot form a mesh, which joins whole nodes only. On one node, "
            f"use num_workers=1 and devices_per_worker={total}; on several, give each worker all cores of its node."
        )


class Neuron(Device):
    name = "neuron"
    packages = (*Device.packages, "torch-neuronx", "neuronx-cc")
    resource = "neuron_cores"
    # Matrix products round their inputs to bfloat16 by default.
    tolerance = 3e-2
    interface_variables = (*Device.interface_variables, "CCOM_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")

    def default_devices(self, shape: Shape) -> int:
        return max(1, int(shape.resources_per_worker.get("neuron_cores", 1)))

    def complete_independent(self, shape: Shape) -> Shape:
        """The rules for the number of cores are those of collectives, so they hold for each worker by itself."""
        return replace(self.complete(replace(shape, num_workers=1)), num_workers=shape.num_workers)

    def validate(self, shape: Shape) -> None:
        cores = shape.devices_per_worker or 1
        if (asked := shape.resources_per_worker.get("neuron_cores", cores)) != cores:
            raise ConfigurationError(
                f"resources_per_worker asks for {asked:g} neuron_cores, but a worker drives {cores}. "
                "Leave 'neuron_cores' out, and set devices_per_worker alone."
            )
        if shape.strategy == "fsdp" and cores == 1:
            raise ConfigurationError(
                "On neuron, FSDP needs one worker per node. Set num_workers to the number of nodes, and "
                f"devices_per_worker to the cores of one: {_NODE_SIZES}."
            )
        _check_counts(shape.num_workers, cores)
        placement = shape.scaling_kwargs.get("placement_strategy")
        if shape.num_workers > 1 and placement == ("STRICT_PACK" if cores > 1 else "STRICT_SPREAD"):
            raise ConfigurationError(
                f"placement_strategy={placement!r} cannot place workers with {cores} core(s) each so that Neuron "
                "connects them. Take it out of scaling_kwargs."
            )
        if shape.strategy == "fsdp":
            _log.warning("[rayxla] FSDP on Trainium is experimental. Run `rayxla check` with the same options first.")

    def resources(self, shape: Shape) -> dict[str, float]:
        return {"CPU": 1, "neuron_cores": shape.devices_per_worker or 1}

    def scaling(self, shape: Shape) -> Json:
        # Ray's default packs where it can, and otherwise scatters the workers over whatever cores are free.
        if (shape.devices_per_worker or 1) > 1:
            placement = "STRICT_SPREAD"
        else:
            placement = "STRICT_PACK" if shape.num_workers <= _NODE else "PACK"
        return {"placement_strategy": placement, **super().scaling(shape)}

    def devices_of(self, worker: Worker) -> int:
        return len(self.held_by(worker)) or 1

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        return GradientPath.MESH if devices_per_worker > 1 else GradientPath.COLLECTIVE

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        self._check_group(group)
        root = group.workers[0].host
        defaults = dict(_EFA) if group.num_nodes > 1 else {}
        if group.compile_cache:
            defaults["NEURON_COMPILE_CACHE_URL"] = group.compile_cache
        own = {
            "PJRT_DEVICE": "NEURON",
            # With Neuron's default of 1, `split` gives wrong values and no error (pytorch/xla#8640).
            "XLA_DISABLE_FUNCTIONALIZATION": "0",
            "NEURON_RT_ROOT_COMM_ID": f"[{root}]:{group.ports[1]}" if ":" in root else f"{root}:{group.ports[1]}",
            # A mesh worker drives all of these. A worker with one core takes the entry at its local rank, so that
            # ranks and cores rise together as under torchrun, whichever core Ray booked for whom.
            "NEURON_RT_VISIBLE_CORES": ",".join(map(str, self._node_cores(group, rank))),
        }
        if group.devices_per_worker == 1:
            # torch-xla derives Neuron's ranks from torchrun's variables only if it finds this one.
            own["TORCHELASTIC_RUN_ID"] = group.run_id
        else:
            # `use_spmd()` comes too late: importing torch-xla has by then set the process up for one core.
            own["XLA_USE_SPMD"] = "1"
            own["NEURON_PJRT_PROCESS_INDEX"] = str(rank)
            own["NEURON_PJRT_PROCESSES_NUM_DEVICES"] = ",".join([str(group.devices_per_worker)] * len(group.workers))
        return {**super().environment(group, rank), **NOT_A_TPU, **unless_set(defaults), **own}

    def watch_compile_cache(self, storage: "Storage", group: Group, rank: int) -> None:
        # A cache of the user's own may be shared with processes that do not mark it.
        if group.compile_cache and os.environ.get("NEURON_COMPILE_CACHE_URL") == group.compile_cache:
            locks = CompileLocks(storage, group.compile_cache)
            threading.Thread(target=locks.watch, kwargs={"sweeping": rank == 0}, daemon=True).start()

    def _node_cores(self, group: Group, rank: int) -> list[int]:
        return sorted(int(core) for worker in group.on_node_of(rank) for core in self.held_by(worker))

    def _check_group(self, group: Group) -> None:
        cores = group.devices_per_worker
        advice = f"Pass resources_per_worker={{'neuron_cores': {cores}}} to ScalingConfig."
        if (held := self.count_held(group, advice)) != cores:
            raise ConfigurationError(f"devices_per_worker is {cores}, but each worker holds {held} core(s). {advice}")
        _check_counts(len(group.workers), cores)
        by_host = Counter(worker.host for worker in group.workers for _ in range(cores))
        if len(by_host) > 1 and (len(set(by_host.values())) > 1 or min(by_host.values()) % _NODE):
            found = name_some(f"{count} on {host}" for host, count in by_host.items())
            raise ConfigurationError(
                f"Neuron connects only whole nodes of one size, but the workers' cores are spread as {found}. "
                "Ask for all cores of each node, or for one node with placement_strategy='STRICT_PACK'."
            )
        if cores > 1:
            self._check_mesh(group)

    def _check_mesh(self, group: Group) -> None:
        if group.shared_hosts:
            raise ConfigurationError(
                f"A Neuron mesh takes one worker per node, but several are on {name_some(group.shared_hosts)}. "
                f"Give each worker all cores of its node: {_NODE_SIZES}."
            )
        for worker in group.workers:
            cores = self._node_cores(group, worker.rank)
            if cores[-1] - cores[0] != len(cores) - 1:
                raise ConfigurationError(
                    f"A process can drive only consecutive cores, but Ray gave {name_some(cores)} on {worker.host}. "
                    "Wait for the node's other jobs to end, or ask for all of its cores."
                )
