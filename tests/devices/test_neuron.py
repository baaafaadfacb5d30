import importlib
import json
import os
import subprocess
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import pytest
from ray.train import ScalingConfig

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import NOT_A_TPU, GradientPath
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape

NEURON = get_device("neuron")
EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}


def test_prediction_takes_any_number_of_workers_since_they_are_independent():
    assert NEURON.complete_independent(Shape("neuron", 6)) == Shape("neuron", 6, 1)
    assert NEURON.complete_independent(Shape("neuron", 3, 2)) == Shape("neuron", 3, 2)
    with pytest.raises(ConfigurationError, match="cannot connect 3 cores"):
        NEURON.complete_independent(Shape("neuron", 2, 3))
    with pytest.raises(ConfigurationError, match="cannot connect 6 cores"):
        NEURON.complete(Shape("neuron", 6))


def per_core(cores):
    return [[core] for core in cores]


@pytest.fixture
def upstream(monkeypatch):
    """torch-xla's Neuron set-up, loaded apart from the package so that no runtime can start."""
    if not (spec := find_spec("torch_xla")):
        pytest.skip("torch-xla is not installed")
    folder = types.ModuleType("xla_internals")
    folder.__path__ = [str(Path(spec.origin).parent / "_internal")]
    experimental = types.SimpleNamespace(plugins=types.SimpleNamespace(DevicePlugin=object))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "xla_internals", folder)
        patch.setitem(sys.modules, "torch_xla.experimental", experimental)
        patch.setattr("logging.basicConfig", lambda: None)
        return importlib.import_module("xla_internals.neuron")


@pytest.mark.parametrize(
    ("shape", "cores", "placement", "path"),
    [
        (Shape("neuron", 2), 2, "STRICT_PACK", GradientPath.COLLECTIVE),
        (Shape("neuron", 32), 32, "STRICT_PACK", GradientPath.COLLECTIVE),
        (Shape("neuron", 96), 96, "PACK", GradientPath.COLLECTIVE),
        (Shape("neuron", 8, scaling_kwargs={"placement_strategy": "PACK"}), 8, "PACK", GradientPath.COLLECTIVE),
        (Shape("neuron", 1, 2), 2, "STRICT_SPREAD", GradientPath.MESH),
        (Shape("neuron", 1, resources_per_worker={"neuron_cores": 8.0}), 8, "STRICT_SPREAD", GradientPath.MESH),
        (Shape("neuron", 4, 32, "fsdp"), 128, "STRICT_SPREAD", GradientPath.MESH),
    ],
)
def test_ray_books_the_cores_where_neuron_can_connect_them(shape, cores, placement, path):
    shape = NEURON.complete(shape)
    config = ScalingConfig(**NEURON.scaling(shape))
    assert config.total_resources == {"CPU": shape.num_workers, "neuron_cores": cores}
    assert config.placement_strategy == placement
    assert NEURON.gradient_path(shape.devices_per_worker) is path


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (Shape("neuron", 3), "cannot connect 3 cores"),
        (Shape("neuron", 48), "cannot connect 48 cores"),
        (Shape("neuron", 1, 24), "cannot connect 24 cores"),
        (Shape("neuron", 4, 8), "use num_workers=1 and devices_per_worker=32"),
        (Shape("neuron", 32, strategy="fsdp"), "FSDP needs one worker per node"),
        (Shape("neuron", 1, 2, resources_per_worker={"neuron_cores": 8}), "asks for 8 neuron_cores"),
        (Shape("neuron", resources_per_worker={"neuron_cores": 0.5}), "asks for 0.5 neuron_cores"),
        (Shape("neuron", 2, scaling_kwargs={"placement_strategy": "STRICT_SPREAD"}), "out of scaling_kwargs"),
        (Shape("neuron", 2, 32, scaling_kwargs={"placement_strategy": "STRICT_PACK"}), "out of scaling_kwargs"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(shape, message):
    with pytest.raises(ConfigurationError, match=message):
        NEURON.complete(shape)


@pytest.mark.parametrize(
    "nodes",
    [
        [per_core([5])],
        [per_core([1, 0])],
        [per_core([12, 9, 8, 15, 10, 11, 14, 13])],
        [per_core(range(32)), per_core(reversed(range(32)))],
    ],
    ids=["one core", "two cores", "part of a node", "two nodes"],
)
def test_torch_xla_gives_each_rank_its_own_core_and_index(nodes, upstream, make_group, variables):
    group = make_group("neuron_cores", nodes)
    for worker in group.workers:
        node = nodes[worker.node_rank]
        variables.clear()
        variables |= NEURON.environment(group, worker.rank)
        upstream.configure_pjrt_environment()
        upstream.initialize_env(worker.local_rank, len(node))
        expected = {
            "PJRT_DEVICE": "NEURON",
            "NEURON_RT_ROOT_COMM_ID": "node-0:7001",
            "NEURON_RT_VISIBLE_CORES": str(sorted(node)[worker.local_rank][0]),
            "NEURON_PJRT_PROCESS_INDEX": str(worker.rank),
            "NEURON_PJRT_WORLD_SIZE": str(len(group.workers)),
            "PJRT_LOCAL_PROCESS_RANK": str(worker.local_rank),
            "PJRT_LOCAL_PROCESS_COUNT": str(len(node)),
        }
        assert {name: variables.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("nodes", "cores", "counts"), [(1, [1, 0], "2"), (1, range(8, 16), "8"), (3, range(32), "32,32,32")]
)
def test_torch_xla_leaves_a_mesh_worker_all_its_cores(nodes, cores, counts, upstream, make_group, variables):
    group = make_group("neuron_cores", [[cores]] * nodes)
    assert NEURON.devices_of(group.workers[0]) == len(cores)
    for rank in range(nodes):
        given = NEURON.environment(group, rank)
        variables.clear()
        variables |= given
        upstream.configure_pjrt_environment()
        assert variables == given
        assert upstream.get_visible_cores_list() == sorted(cores)
        assert given["XLA_USE_SPMD"] == "1"
        assert (given["NEURON_PJRT_PROCESSES_NUM_DEVICES"], given["NEURON_PJRT_PROCESS_INDEX"]) == (counts, str(rank))


SPLIT = """
import torch, torch_xla
print([part.cpu().tolist() for part in torch.arange(12).reshape(2, 6).to(torch_xla.device()).split([1, 2, 3], dim=1)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=pytest.mark.long)], ids=["ours", "Neuron's default"])
def test_split_is_right_on_the_cpu_device_only_with_a_workers_setting(ours, make_group, variables):
    name = "XLA_DISABLE_FUNCTIONALIZATION"
    variables[name] = "1"
    setting = NEURON.environment(make_group("neuron_cores", [[[0]]]), 0)[name] if ours else "1"
    env = {**os.environ, **NOT_A_TPU, "PJRT_DEVICE": "CPU", name: setting}

    done = subprocess.run([sys.executable, "-c", SPLIT], env=env, stdout=subprocess.PIPE, check=True)

    assert (json.loads(done.stdout) == [[[0], [6]], [[1, 2], [7, 8]], [[3, 4, 5], [9, 10, 11]]]) == ours


@pytest.mark.parametrize(("strategy", "lines"), [("fsdp", 1), ("ddp", 0)])
def test_the_log_calls_fsdp_experimental(strategy, lines, caplog):
    NEURON.complete(Shape("neuron", 1, 32, strategy))
    assert caplog.text.count("FSDP on Trainium is experimental") == lines


def test_an_ipv6_root_is_written_as_torch_xla_writes_it(upstream, make_group, variables):
    given = NEURON.environment(make_group("neuron_cores", [per_core([0, 1])], hosts=["::1"]), 1)
    variables["MASTER_ADDR"] = given["MASTER_ADDR"]
    upstream.set_rt_root_comm_id()
    assert given["NEURON_RT_ROOT_COMM_ID"] == variables["NEURON_RT_ROOT_COMM_ID"].rpartition(":")[0] + ":7001"


def test_efa_is_set_up_between_nodes_only(make_group, variables):
    variables.clear()
    assert not EFA.keys() & NEURON.environment(make_group("neuron_cores", [per_core(range(32))]), 0).keys()
    assert EFA.items() <= NEURON.environment(make_group("neuron_cores", [per_core(range(32))] * 2), 40).items()


@pytest.mark.parametrize("cache", ["s3://ml/flights/compiled", "/mnt/store/compiled", None])
def test_compiled_graphs_are_kept_in_the_store(cache, make_group):
    given = NEURON.environment(make_group("neuron_cores", [[[0]]], compile_cache=cache), 0)
    assert given.get("NEURON_COMPILE_CACHE_URL") == cache


def test_the_users_tunables_win_but_not_a_stale_root(make_group, variables):
    variables |= {"FI_PROVIDER": "tcp", "NEURON_COMPILE_CACHE_URL": "/mine", "NEURON_RT_ROOT_COMM_ID": "gone:1"}
    variables |= NEURON.environment(make_group("neuron_cores", [[range(32)]] * 2, compile_cache="/store"), 1)
    assert (variables["FI_PROVIDER"], variables["NEURON_COMPILE_CACHE_URL"]) == ("tcp", "/mine")
    assert variables["NEURON_RT_ROOT_COMM_ID"] == "node-0:7001"


@pytest.mark.parametrize(
    ("nodes", "devices", "message"),
    [
        ([[[], []]], 1, "no neuron_cores to rank 0, 1. Pass resources_per_worker"),
        ([[[0, 1]]], 1, "devices_per_worker is 1, but each worker holds 2"),
        ([per_core(range(3))], 1, "cannot connect 3 cores"),
        ([[[0, 1], [2, 3]]], 2, "joins whole nodes only"),
        ([per_core([0]), per_core([0])], 1, "spread as 1 on node-0, 1 on node-1"),
        ([per_core(range(64)), per_core(range(32))], 1, "spread as 64 on node-0, 32 on node-1"),
        ([[range(32), range(32, 64)]], 32, "one worker per node, but several are on node-0"),
        ([[[1, 3]]], 2, "only consecutive cores, but Ray gave 1, 3 on node-0"),
    ],
)
def test_a_group_that_cannot_work_is_refused_on_every_rank(nodes, devices, message, make_group):
    group = make_group("neuron_cores", nodes, devices_per_worker=devices)
    for worker in group.workers:
        with pytest.raises(ConfigurationError, match=message):
            NEURON.environment(group, worker.rank)
