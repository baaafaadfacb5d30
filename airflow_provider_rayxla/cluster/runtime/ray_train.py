"""Starting a group of workers through Ray Train, which places them together and restarts them if one is lost."""

import logging
import os
import tempfile
from typing import Any

import ray.train

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.failures import root_cause
from airflow_provider_rayxla.cluster.runtime.worker_main import worker_main
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.neuron_cache import compile_cache_of
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.strategies.xla.config import WorkerConfig
from airflow_provider_rayxla.upstream.ray import TrainerWithoutHelpers


class _LossReporter(ray.train.UserCallback):
    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = root_cause(ray.train.WorkerGroupError("", worker_exceptions))
        self.mailbox.post.remote(-1, "lost", cause.to_json())


def scaling_config(shape: Shape) -> ray.train.ScalingConfig:
    try:
        return ray.train.ScalingConfig(**get_device(shape.device).scaling(shape))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Ray refuses these workers: {error}. Check scaling_kwargs.") from None


def run(driver: Driver, shape: Shape, config: Json, max_failures: int) -> None:
    """Call `worker_main(config)` on every worker, and return when all have ended."""
    # A failure is reported once, as the task's error. Ray Train would log it again with every restart.
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    # Ray Train's own `print` writes each line twice where a stream is redirected, as a script's is.
    os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")
    backend = WorkerConfig(
        device=shape.device,
        devices_per_worker=shape.devices_per_worker,
        compile_cache=compile_cache_of(driver.store.root),
        scaling=shape.scaling_kwargs,
    )
    # Ray Train wants a folder of its own. Checkpoints do not go through it.
    with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
        TrainerWithoutHelpers(
            worker_main,
            train_loop_config=config,
            backend_config=backend,
            scaling_config=scaling_config(shape),
            run_config=ray.train.RunConfig(
                name=driver.spec.job_id,
                storage_path=folder,
                failure_config=ray.train.FailureConfig(max_failures=max_failures),
                callbacks=[_LossReporter(config["mailbox"])],  # type: ignore[list-item]
            ),
        ).fit()
