import sys

import pytest
from ray.train import ScalingConfig

from airflow_provider_rayxla.devices import DEVICES, get_device
from airflow_provider_rayxla.devices.base import NOT_A_TPU, GradientPath
from airflow_provider_rayxla.devices.network import interface_with
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="interfaces are looked up on Linux only")


@pytest.mark.parametrize(
    ("name", "resources", "path"),
    [
        ("xla-cpu", {"CPU": 1}, GradientPath.HOST),
        ("tpu", {"CPU": 1, "TPU": 4}, GradientPath.MESH),
        ("neuron", {"CPU": 1, "neuron_cores": 1}, GradientPath.COLLECTIVE),
        ("cpu", {"CPU": 1}, GradientPath.NATIVE),
        ("gpu", {"CPU": 1, "GPU": 1}, GradientPath.NATIVE),
    ],
)
def test_one_word_moves_a_task_to_another_device(name, resources, path):
    device = get_device(name)
    shape = device.complete(Shape(name))
    assert device.complete(shape) == shape
    assert ScalingConfig(**device.scaling(shape)).total_resources == resources
    assert device.gradient_path(shape.devices_per_worker) is path


@pytest.mark.parametrize("name", DEVICES)
def test_the_users_resources_are_added_to_the_devices(name):
    device = get_device(name)
    shape = device.complete(Shape(name, resources_per_worker={"CPU": 6, "disk": 2}))
    total = ScalingConfig(**device.scaling(shape)).total_resources
    own = ScalingConfig(**device.scaling(device.complete(Shape(name)))).total_resources
    assert total == {**own, "CPU": 6, "disk": 2}


@pytest.mark.parametrize("name", DEVICES)
def test_only_a_tpu_worker_may_ask_googles_metadata_host(name, make_group):
    device = get_device(name)
    given = device.environment(make_group(device.resource, [[[0]]]), 0)
    assert {key: given[key] for key in NOT_A_TPU if key in given} == ({} if name == "tpu" else NOT_A_TPU)


def test_a_misspelled_device_gets_a_suggestion():
    with pytest.raises(ConfigurationError, match=r"must be one of .*Did you mean .?neuron"):
        get_device("nueron")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (Shape("cpu", scaling_kwargs={"num_workers": 2}), "Pass num_workers as an argument of its own"),
        (Shape("cpu", scaling_kwargs={"use_gpu": True}), "use_gpu contradicts device='cpu'"),
        (Shape("tpu", scaling_kwargs={"use_tpu": False}), "use_tpu contradicts device='tpu'"),
        (Shape("xla-cpu", resources_per_worker={"TPU": 4}), "uses no TPU"),
        (Shape("neuron", resources_per_worker={"GPU": 1}), "uses no GPU"),
        (Shape("cpu", devices_per_worker=2), "raise num_workers"),
        (Shape("xla-cpu", devices_per_worker=1, strategy="fsdp"), "devices_per_worker to 2 or more"),
        (Shape("gpu", devices_per_worker=2), "raise num_workers"),
        (Shape("gpu", resources_per_worker={"GPU": 2}), "asks for 2 GPU"),
        (Shape("gpu", resources_per_worker={"GPU": 0}), "asks for 0 GPU"),
        (Shape("gpu", 2, resources_per_worker={"GPU": 0.5}), "asks for 0.5 GPU"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(shape, message):
    with pytest.raises(ConfigurationError, match=message):
        get_device(shape.device).complete(shape)


@pytest.mark.parametrize(
    ("shape", "gpus"),
    [
        (Shape("gpu", 8), 8),
        (Shape("gpu", 4, strategy="fsdp", scaling_kwargs={"accelerator_type": "H100", "use_gpu": True}), 4),
        (Shape("gpu", resources_per_worker={"GPU": 0.5}), 0.5),
    ],
)
def test_ray_books_the_gpus(shape, gpus):
    gpu = get_device("gpu")
    assert ScalingConfig(**gpu.scaling(gpu.complete(shape))).total_resources["GPU"] == gpus


def test_gpu_workers_get_torchruns_variables_and_keep_rays_choice_of_gpus(make_group):
    gpu = get_device("gpu")
    assert gpu.process_group == "nccl"
    assert gpu.environment(make_group("GPU", [[[0], [1]], [[0], [1], [2]]]), 3) == {
        "RANK": "3",
        "WORLD_SIZE": "5",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "3",
        "NODE_RANK": "1",
        "MASTER_ADDR": "node-0",
        "MASTER_PORT": "7000",
        **NOT_A_TPU,
    }


def test_a_worker_without_a_gpu_is_refused(make_group):
    with pytest.raises(ConfigurationError, match=r"no GPU to rank 1\. Pass use_gpu=True"):
        get_device("gpu").environment(make_group("GPU", [[[0], []]]), 0)


@linux_only
def test_an_interface_is_found_by_its_address():
    assert interface_with("127.0.0.1") == "lo"
    assert interface_with("no address") is None


@linux_only
@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        ("xla-cpu", [], {"GLOO"}),
        ("tpu", range(4), {"GLOO"}),
        ("gpu", [0], {"GLOO", "NCCL"}),
        ("neuron", range(32), {"GLOO", "NCCL", "CCOM"}),
    ],
)
def test_several_nodes_talk_over_rays_interface_unless_the_user_chose(name, ids, expected, make_group, variables):
    device = get_device(name)

    def interfaces(nodes):
        given = device.environment(make_group(device.resource, [[ids]] * nodes, hosts=["127.0.0.1", "other"]), 0)
        return {key.partition("_")[0]: value for key, value in given.items() if key.endswith("_SOCKET_IFNAME")}

    variables.clear()
    assert interfaces(1) == {}
    assert interfaces(2) == dict.fromkeys(expected, "lo")
    variables["GLOO_SOCKET_IFNAME"] = "chosen"
    assert interfaces(2) == dict.fromkeys(expected - {"GLOO"}, "lo")
