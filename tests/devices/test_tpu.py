import pytest
from ray._private.accelerators import tpu as ray_tpu
from ray.train import ScalingConfig
from ray.util.tpu import get_tpu_version_from_type, get_tpu_worker_resources

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.tpu import GENERATIONS
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape

TPU = get_device("tpu")


def shape(workers=1, kind=None, topology=None, *, devices=None, chips=None, strategy="ddp", **scaling):
    scaling |= {key: value for key, value in (("accelerator_type", kind), ("topology", topology)) if value}
    return Shape("tpu", workers, devices, strategy, {} if chips is None else {"TPU": chips}, scaling)


@pytest.mark.parametrize(
    ("asked", "chips", "devices"),
    [
        (shape(), 4, 4),
        (shape(devices=1), 1, 1),
        (shape(devices=8), 8, 8),
        (shape(chips=8), 8, 8),
        (shape(chips=4, devices=8), 4, 8),
        (shape(1, "TPU-V2"), 4, 8),
        (shape(1, "TPU-V3", devices=8), 4, 8),
        (shape(1, "TPU-V3", devices=2, strategy="fsdp"), 1, 2),
        (shape(4, "TPU-V3", "4x4"), 4, 8),
        (shape(1, "TPU-V4", "2x2x1"), 4, 4),
        (shape(2, "TPU-V4", "2x2x2", strategy="fsdp"), 4, 4),
        (shape(16, "TPU-V5P", "4x4x4"), 4, 4),
        (shape(1, "TPU-V5LITEPOD", "1x1"), 1, 1),
        (shape(1, "TPU-V6E", "2x4"), 8, 8),
        (shape(4, "TPU-V6E", "4x4", use_tpu=True), 4, 4),
        (shape(2, "TPU-V7X", "2x2x2"), 4, 8),
    ],
)
def test_ray_books_one_whole_host_per_worker(asked, chips, devices):
    completed = TPU.complete(asked)
    config = ScalingConfig(**TPU.scaling(completed))
    assert config.use_tpu
    assert config.total_resources["TPU"] == chips * asked.num_workers
    assert completed.devices_per_worker == devices
    assert TPU.complete(completed) == completed


def test_a_cluster_may_count_devices_instead_of_chips(variables):
    variables["RAY_TPU_RESOURCE_PER_CHIP"] = "2"
    completed = TPU.complete(shape(2, "TPU-V7X", "2x2x2", chips=8))
    assert completed.devices_per_worker == 8
    assert ScalingConfig(**TPU.scaling(completed)).total_resources["TPU"] == 16


@pytest.mark.parametrize(
    ("given", "advertised"), [("v6e", "TPU-V6E"), ("tpu7x", "TPU-V7X"), ("TPU-v5e", "TPU-V5LITEPOD")]
)
def test_a_generation_is_asked_for_by_the_name_that_nodes_advertise(given, advertised):
    config = ScalingConfig(**TPU.scaling(TPU.complete(shape(1, given))))
    assert f"accelerator_type:{advertised}" in config.total_resources


def test_the_topologies_are_those_that_ray_can_reserve():
    ours = {get_tpu_version_from_type(generation.name): set(generation.topologies) for generation in GENERATIONS}
    assert ours == ray_tpu.VALID_TPU_TOPOLOGY


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_every_topology_has_the_hosts_and_chips_that_ray_expects(generation):
    for topology in generation.topologies:
        hosts, resources = get_tpu_worker_resources(topology, generation.name)
        assert TPU.resources(TPU.complete(shape(hosts, generation.name, topology))) == resources


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (shape(4), "needs a slice.*use num_workers=1"),
        (shape(4, "TPU-V6E"), "needs a slice"),
        (shape(4, topology="4x4"), "topology needs accelerator_type"),
        (shape(4, "v6e-16", "4x4"), "must be one of TPU-V2.*size goes in topology"),
        (shape(4, "TPU-V4", "4x4"), "TPU-V4 has no topology '4x4'. Use one of 2x2x1"),
        (shape(4, "TPU-V6E", [4, 4]), "has no topology"),
        (shape(1, "TPU-V6E", "4x4"), r"Set num_workers=4, or change the topology\.$"),
        (shape(8, "TPU-V6E", "4x4"), "Set num_workers=4.*several slices is not supported"),
        (shape(2, "TPU-V6E", "2x4"), "Set num_workers=1"),
        (shape(4, "TPU-V6E", "4x4", chips=1), "must hold its host's 4 chips"),
        (shape(4, "TPU-V6E", "4x4", devices=8), "make 4 XLA device"),
        (shape(4, "TPU-V3", "4x4", devices=4), "make 8 XLA device"),
        (shape(1, "TPU-V3", devices=1), "make 2 XLA device"),
        (shape(1, "TPU-V4", devices=8), "make 4 XLA device"),
        (shape(chips=4, devices=2), "make 4 XLA device"),
        (shape(devices=3), "cannot hold 3 TPU chips"),
        (shape(chips=0), "cannot hold 0 TPU chips"),
        (shape(chips=0.5), "cannot hold 0.5 TPU chips"),
        (shape(devices=1, strategy="fsdp"), "nothing to shard over"),
        (shape(4, "TPU-V6E", "4x4", label_selector={"zone": "a"}), "Take label_selector out"),
        (shape(4, "TPU-V6E", "4x4", placement_strategy="STRICT_PACK"), "Take placement_strategy out"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(asked, message):
    with pytest.raises(ConfigurationError, match=message):
        TPU.complete(asked)


@pytest.mark.parametrize(("hosts", "chips", "devices"), [(1, 1, 1), (1, 8, 8), (2, 4, 8), (4, 4, 4)])
def test_a_host_keeps_the_place_in_its_slice_that_google_gave_it(hosts, chips, devices, make_group, variables):
    variables["TPU_WORKER_HOSTNAMES"] = ",".join(f"tpu-{n}" for n in range(hosts))
    group = make_group("TPU", [[range(chips)]] * hosts, devices_per_worker=devices)
    assert TPU.devices_of(group.workers[0]) == chips
    for rank in range(hosts):
        assert TPU.environment(group, rank) == {
            "PJRT_DEVICE": "TPU",
            "RANK": str(rank),
            "WORLD_SIZE": str(hosts),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "NODE_RANK": str(rank),
            "MASTER_ADDR": "node-0",
            "MASTER_PORT": "7000",
        }


@pytest.mark.parametrize(("chips", "bounds"), [(1, "1,1,1"), (2, "1,2,1"), (4, "2,2,1"), (8, "2,4,1")])
def test_the_bounds_match_a_lone_workers_share_of_a_host(chips, bounds, make_group, variables, monkeypatch):
    manager = ray_tpu.TPUAcceleratorManager
    monkeypatch.setattr(manager, "get_current_node_num_accelerators", lambda: 8)
    variables |= {"TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1", "TPU_HOST_BOUNDS": "1,1,1"}
    manager.set_current_process_visible_accelerator_ids([str(chip) for chip in range(chips)])
    variables |= TPU.environment(make_group("TPU", [[range(chips)]]), 0)
    assert (variables["TPU_CHIPS_PER_HOST_BOUNDS"], variables["TPU_HOST_BOUNDS"]) == (bounds, "1,1,1")


@pytest.mark.parametrize(
    ("nodes", "devices", "node_variables", "message"),
    [
        ([[[]]], 1, {}, "no TPU to rank 0. Pass use_tpu=True"),
        ([[[0], [1], [2], [3]]], 1, {}, "one worker per host, but several are on node-0"),
        ([[[0, 1]], [[0, 1]]], 2, {}, "cuts a worker with 2 chip"),
        ([[range(4)]], 2, {}, "devices_per_worker is 2, but each worker holds 4"),
        ([[range(4)]], 4, {"TPU_WORKER_HOSTNAMES": "a,b"}, "Set num_workers=2"),
        ([[range(4)]] * 4, 4, {"TPU_WORKER_HOSTNAMES": "a,b"}, "Set num_workers=2"),
        ([[range(4)]] * 2, 4, {"MEGASCALE_NUM_SLICES": "2"}, "one of 2 slices"),
    ],
)
def test_a_group_that_cannot_work_is_refused(nodes, devices, node_variables, message, make_group, variables):
    variables |= node_variables
    with pytest.raises(ConfigurationError, match=message):
        TPU.environment(make_group("TPU", nodes, devices_per_worker=devices), 0)


def test_a_predicting_worker_on_a_host_of_a_larger_slice_is_not_told_to_take_the_slice(make_group, variables):
    group = make_group("TPU", [[range(4)]], independent=True)
    variables["TPU_WORKER_HOSTNAMES"] = "a"
    assert TPU.environment(group, 0)["PJRT_DEVICE"] == "TPU"
    variables["TPU_WORKER_HOSTNAMES"] = "a,b"
    with pytest.raises(ConfigurationError, match=r"one of a slice's 2 hosts .* on a slice of one host"):
        TPU.environment(group, 0)
