"""XLA's CPU device: the real compiler on any machine, for tests and trials."""

import os

from airflow_provider_rayxla.devices.base import NOT_A_TPU, Device, GradientPath, Group
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape


class XlaCpu(Device):
    name = "xla-cpu"

    def default_devices(self, shape: Shape) -> int:
        return 2 if shape.strategy == "fsdp" else 1

    def validate(self, shape: Shape) -> None:
        if shape.strategy == "fsdp" and shape.devices_per_worker == 1:
            raise ConfigurationError("On xla-cpu, FSDP shards within a worker. Set devices_per_worker to 2 or more.")

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        # On this device an XLA collective between processes returns each rank's own value, with no error.
        return GradientPath.HOST

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        # By default, a maximum on this device skips NaN.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_enable_fast_min_max=false".strip()
        own = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(group.devices_per_worker), "XLA_FLAGS": flags}
        return {**super().environment(group, rank), **NOT_A_TPU, **own}
