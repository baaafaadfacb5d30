"""Plain PyTorch on the CPU, without XLA."""

from airflow_provider_rayxla.devices.base import NOT_A_TPU, Device, GradientPath, Group
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape


class Cpu(Device):
    name = "cpu"
    xla = False
    packages = ("torch", "lightning")

    def validate(self, shape: Shape) -> None:
        if shape.devices_per_worker != 1:
            raise ConfigurationError("A cpu worker is one device. Leave devices_per_worker out and raise num_workers.")

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        return GradientPath.NATIVE

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        return {**super().environment(group, rank), **NOT_A_TPU}
