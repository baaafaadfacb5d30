"""The manual's worker groups, as Ray's autoscaler reads them while they have no node."""

import re
from functools import partial
from pathlib import Path

import pytest
import yaml
from ray._common.utils import resources_from_ray_options
from ray.autoscaler._private import resource_demand_scheduler as scheduler
from ray.autoscaler._private.kuberay.autoscaling_config import _generate_available_node_types_from_ray_cr_spec
from ray.train._internal.autoscaling_coordinator_client import build_train_resource_request

from airflow_provider_rayxla.cluster.runtime.lone_worker import actor_options
from airflow_provider_rayxla.cluster.runtime.ray_train import scaling_config
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.protocol.shape import Shape

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference" / "devices.md"
V6E_16 = Shape("tpu", 4, scaling_kwargs={"accelerator_type": "v6e", "topology": "4x4"})


@pytest.fixture
def cluster():
    manifest = yaml.safe_load((ROOT / "dags_examples" / "tpu_cluster.yaml").read_text())
    (more_groups,) = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.S))
    manifest["spec"]["workerGroupSpecs"] += more_groups
    return manifest["spec"]


def launched(cluster, bundles):
    """The nodes that the autoscaler would start, by group."""
    types = _generate_available_node_types_from_ray_cr_spec(cluster)
    scorer = partial(scheduler._default_utilization_scorer, node_availability_summary=None)
    return dict(scheduler.get_nodes_for(types, {"headgroup": 1}, "headgroup", 100, bundles, scorer)[0])


def asked_for(shape):
    """The bundles that Ray Train sends to the autoscaler."""
    config = scaling_config(get_device(shape.device).complete(shape))
    return build_train_resource_request(config, shape.num_workers)[0]


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [(V6E_16, {"v6e-16": 4}), (Shape("neuron", 64), {"trn1": 2}), (Shape("neuron", 2, 32), {"trn1": 2})],
)
def test_a_training_starts_the_documented_group_from_zero(cluster, shape, nodes):
    assert cluster["enableInTreeAutoscaling"]
    assert launched(cluster, asked_for(shape)) == nodes


def test_a_prediction_starts_the_documented_group_from_zero(cluster):
    assert launched(cluster, [resources_from_ray_options(actor_options(Shape("neuron")))]) == {"trn1": 1}


def test_the_tpu_group_stays_at_zero_unless_it_names_its_accelerator_type(cluster):
    cluster["workerGroupSpecs"][0]["rayStartParams"] = {}

    assert launched(cluster, asked_for(V6E_16)) == {}
