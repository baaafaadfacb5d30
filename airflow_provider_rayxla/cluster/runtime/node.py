"""What a process says of the node that it runs on."""

import ray

from airflow_provider_rayxla.devices import DEVICES
from airflow_provider_rayxla.devices.versions import installed
from airflow_provider_rayxla.protocol.check import Node


def this_node() -> Node:
    """This node's id and address, with the installed versions of every device's packages."""
    packages = dict.fromkeys(package for device in DEVICES.values() for package in device.packages)
    versions = installed((*packages, "libtpu", "torchmetrics", "boto3", "pyarrow", "pandas"))
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), versions)
