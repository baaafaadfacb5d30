"""NVIDIA GPUs, without XLA: one GPU per worker, under PyTorch's own DDP or FSDP."""

from airflow_provider_rayxla.devices.base import NOT_A_TPU, Device, GradientPath, Group
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape


class Gpu(Device):
    name = "gpu"
    xla = False
    process_group = "nccl"
    packages = ("torch", "lightning")
    resource = "GPU"
    interface_variables = (*Device.interface_variables, "NCCL_SOCKET_IFNAME")
    # Convolutions round their inputs to TF32 by default.
    tolerance = 5e-3

    def validate(self, shape: Shape) -> None:
        if shape.devices_per_worker != 1:
            raise ConfigurationError("A gpu worker is one GPU. Leave devices_per_worker out and raise num_workers.")
        asked = shape.resources_per_worker.get("GPU", 1)
        # NCCL refuses two ranks on one GPU, so only a lone worker may take a fraction.
        if asked != 1 and not (0 < asked < 1 and shape.num_workers == 1):
            raise ConfigurationError(
                f"resources_per_worker asks for {asked:g} GPU, but each worker needs one of its own. "
                "Leave 'GPU' out, and set num_workers to the number of GPUs."
            )

    def resources(self, shape: Shape) -> dict[str, float]:
        return {"CPU": 1, "GPU": 1}

    def gradient_path(self, devices_per_worker: int) -> GradientPath:
        return GradientPath.NATIVE

    def environment(self, group: Group, rank: int) -> dict[str, str]:
        self.count_held(group, "Pass use_gpu=True to ScalingConfig.")
        return {**super().environment(group, rank), **NOT_A_TPU}
