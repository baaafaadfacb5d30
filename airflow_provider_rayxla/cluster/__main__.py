"""A job's entrypoint: `python -m airflow_provider_rayxla.cluster <store> <job id>`."""

import signal
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.protocol.job import EXIT_CONFIGURATION
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building


def _job_of(kind: str) -> Callable[[Driver], Any]:
    """The function that runs a job. Only this kind's module is imported, because some take seconds to import."""
    run: Callable[[Driver], Any]
    match kind:
        case "preprocess":
            from airflow_provider_rayxla.cluster.preprocess.job import run
        case "train":
            from airflow_provider_rayxla.cluster.train.job import run
        case "evaluate":
            from airflow_provider_rayxla.cluster.evaluate.job import run
        case "predict":
            from airflow_provider_rayxla.cluster.predict.job import run
        case "function":
            from airflow_provider_rayxla.cluster.function.job import run
        case "check":
            from airflow_provider_rayxla.cluster.check.job import run
        case _:
            raise ConfigurationError(f"The cluster's airflow-provider-rayxla cannot run a job of the kind {kind!r}.")
    return run


def main(root: str, job_id: str) -> None:
    files = JobFiles(Store(Storage(), root), job_id)
    try:
        driver = Driver(files, files.spec())
        driver.start()
    except (RayXLAError, ImportError) as error:
        print(f"[rayxla] The job cannot use the store. {building.as_typed(error).message}", flush=True)
        print("[rayxla] Give the cluster access to it, or pass forward_credentials=True.", flush=True)
        sys.exit(EXIT_CONFIGURATION if not building.as_typed(error).retryable else 1)
    try:
        # A user's function may call ray.init itself, or need no Ray at all.
        if driver.spec.kind != "function":
            import ray

            ray.init()
            # Ray's handler for SIGTERM raises SystemExit, so a job that is stopped would be reported as failed.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        result = _job_of(driver.spec.kind)(driver)
        driver.succeed(to_json(result) if is_dataclass(result) else result)
    except BaseException as error:
        driver.fail(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
