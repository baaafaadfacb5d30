import platform
from importlib import metadata

import pytest

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.versions import check_versions, installed, untested
from airflow_provider_rayxla.errors import ConfigurationError

GOOD = {"torch": "2.9.1", "lightning": "2.6.6", "torch-xla": "2.9.0"}


def test_versions_are_read_and_a_missing_package_is_none():
    assert installed(["no-such-package"]) == {
        "python": platform.python_version(),
        "ray": metadata.version("ray"),
        "no-such-package": None,
    }


@pytest.mark.parametrize(
    ("device", "nodes"),
    [
        ("tpu", {"a": GOOD, "b": GOOD}),
        ("xla-cpu", {"a": GOOD, "b": GOOD | {"torch": "2.9.1+cpu"}}),
        ("neuron", {"a": GOOD | {"torch-neuronx": "2.9.0.2.13.1+abc", "neuronx-cc": "2.24.1"}}),
        ("gpu", {"a": GOOD | {"torch-xla": None}}),
        ("cpu", {"a": GOOD | {"torch": "2.10.0"}}),
    ],
)
def test_nodes_that_fit_together_pass(device, nodes):
    check_versions(get_device(device), nodes)


@pytest.mark.parametrize(
    ("device", "nodes", "message"),
    [
        ("tpu", {"a": GOOD, "b": GOOD | {"torch-xla": None}}, r"needs the package torch-xla, which is missing on b\."),
        ("neuron", {"a": GOOD, "b": GOOD}, r"needs the package torch-neuronx, which is missing on a, b\."),
        ("xla-cpu", {"a": GOOD | {"torch": "2.10.0"}}, r"2\.10\.0 and torch-xla 2\.9\.0 on a .* torch==2\.9\.\*"),
        (
            "gpu",
            {"a": GOOD, "b": GOOD | {"lightning": "2.6.0"}, "c": GOOD},
            r"different versions of lightning: 2\.6\.6 on a, c; 2\.6\.0 on b\.",
        ),
    ],
)
def test_nodes_that_do_not_fit_are_named(device, nodes, message):
    with pytest.raises(ConfigurationError, match=message):
        check_versions(get_device(device), nodes)


@pytest.mark.parametrize(
    ("device", "versions", "found"),
    [
        ("tpu", GOOD | {"ray": "2.61.0", "torch-xla": "2.9.0+git1234"}, {}),
        ("tpu", GOOD | {"ray": "2.61.1", "torch-xla": "2.10.0"}, {"ray": "2.61.1", "torch-xla": "2.10.0"}),
        ("gpu", GOOD | {"lightning": "2.7.0rc1", "torch-xla": "2.10.0"}, {"lightning": "2.7.0rc1"}),
        ("gpu", GOOD | {"torch": "2.9.1+cu128"}, {}),
        ("cpu", GOOD | {"torch": "2.10.0"}, {"torch": "2.10.0"}),
        ("tpu", {"lightning": None}, {}),
    ],
)
def test_untested_versions_are_those_that_the_device_uses(device, versions, found):
    assert untested(get_device(device), versions) == found
