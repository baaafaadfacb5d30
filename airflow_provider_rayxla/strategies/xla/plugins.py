"""The accelerator and the precision plugin that the XLA strategies bring along."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.strategies.precision import rounding_late

PRECISIONS = ("32-true", "bf16-mixed", "bf16-true")


class WorkerAccelerator(Accelerator):
    """Whatever XLA device the worker was given. Lightning's own counts only TPU chips."""

    def setup_device(self, device: torch.device) -> None:
        process.start()

    def teardown(self) -> None:
        """The runtime lives as long as the worker."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [torch.device("xla", 0)]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "ray-xla"


def for_xla(plugin: Precision | None) -> Precision | None:
    """The plugin that Lightning chose for `Trainer(precision=...)`, with its CUDA autocast replaced by XLA's."""
    if plugin is not None and plugin.precision not in PRECISIONS:
        raise ConfigurationError(
            f"precision={plugin.precision!r} does not run on XLA. Use {', '.join(PRECISIONS)}. "
            "For a script, set it in trainer_kwargs."
        )
    if type(plugin) is MixedPrecision:
        return MixedPrecision("bf16-mixed", "xla")
    return plugin and rounding_late(plugin, "xla")
