"""One small module per device: its Ray resources, its variables and what is valid on it. Imports no ML library."""

from airflow_provider_rayxla.devices.base import Device
from airflow_provider_rayxla.devices.cpu import Cpu
from airflow_provider_rayxla.devices.gpu import Gpu
from airflow_provider_rayxla.devices.neuron import Neuron
from airflow_provider_rayxla.devices.tpu import Tpu
from airflow_provider_rayxla.devices.xla_cpu import XlaCpu
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean

DEVICES: dict[str, Device] = {device.name: device for device in (XlaCpu(), Tpu(), Neuron(), Cpu(), Gpu())}


def get_device(name: str) -> Device:
    if name not in DEVICES:
        raise ConfigurationError(
            f"device is {name!r}, but must be one of {', '.join(DEVICES)}.{did_you_mean(name, DEVICES)}"
        )
    return DEVICES[name]
