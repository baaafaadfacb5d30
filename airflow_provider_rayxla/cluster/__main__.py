"""A job's entrypoint: `python -m airflow_provider_rayxla.cluster <store> <job id>`."""

import signal
import sys
from dataclasses import is_dataclass
from importlib import import_module

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.errors import RayXLAError
from airflow_provider_rayxla.protocol.job import EXIT_CONFIGURATION
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building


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
            # Ray's handler raises SystemExit, which would be reported as the job's own failure.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        result = import_module(f"{__package__}.{driver.spec.kind}.job").run(driver)
        driver.succeed(to_json(result) if is_dataclass(result) else result)
    except BaseException as error:
        driver.fail(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
