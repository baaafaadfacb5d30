"""S3, Ray and Airflow, wired together as a deployment would be."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from airflow_provider_rayxla.local.airflow import AirflowInstance
from airflow_provider_rayxla.local.ray import RayCluster
from airflow_provider_rayxla.local.s3 import S3Server

STORE_BUCKET = "mlops"
RAW_BUCKET = "raw"
STORE = f"s3://{STORE_BUCKET}/store"
AIRFLOW_ENV = {"AIRFLOW__RAYXLA__STORE": STORE}


def create_buckets(s3: S3Server) -> None:
    for bucket in (STORE_BUCKET, RAW_BUCKET):
        s3.create_bucket(bucket)


def add_connections(airflow: AirflowInstance, s3: S3Server, ray: RayCluster, name: str = "default") -> None:
    """Store the connections through which Airflow reaches Ray and S3."""
    airflow.add_connection(f"ray_{name}", conn_type="ray", host=ray.url, password=ray.token)
    airflow.add_connection(
        f"aws_{name}",
        conn_type="aws",
        login=s3.access_key,
        password=s3.secret_key,
        extra={"endpoint_url": s3.endpoint, "region_name": s3.region},
    )


class Stack:
    """The three services, with their state and logs under `folder`.

    Ray has S3 keys of its own but not the endpoint, which each job gets from Airflow's connection.
    """

    store = STORE

    def __init__(
        self,
        folder: str | Path,
        dags_folder: str | Path,
        *,
        airflow_env: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.s3 = S3Server(self.folder / "s3")
        self.ray = RayCluster(self.folder / "ray", env=self.s3.credentials_env)
        self.airflow = AirflowInstance(self.folder / "airflow", dags_folder, env={**AIRFLOW_ENV, **(airflow_env or {})})
        # Airflow is waited for first, since its components cannot start until its migration has been seen to end.
        self._services = (self.airflow, self.ray, self.s3)

    def start(self) -> Self:
        """Start all three at once. If that fails, nothing is left running."""
        try:
            for service in self._services:
                service.launch()
            for service in self._services:
                service.wait_until_ready()
            create_buckets(self.s3)
            add_connections(self.airflow, self.s3, self.ray)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        with ExitStack() as stops:
            for service in reversed(self._services):
                stops.callback(service.stop)

    def check(self) -> None:
        """Raise `ServiceError` if any process of the stack has died."""
        for service in self._services:
            service.check()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
