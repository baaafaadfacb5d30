"""Predictions as one file, which the driver joins from the files that the workers staged."""

import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from airflow_provider_rayxla.cluster.predict.pieces import Written
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.store.backends.storage import in_parallel

# S3 cannot rename a folder, so only a single object appears whole or not at all.
FILE_NAME = "predictions.parquet"


class SingleFile:
    def __init__(self, driver: Driver, spec: PredictSpec) -> None:
        self.driver, self.storage, self.spec = driver, driver.store.storage, spec
        self.uri = spec.output if spec.replaces and spec.output.endswith(".parquet") else f"{spec.output}/{FILE_NAME}"

    def is_published(self) -> bool:
        return not self.spec.replaces and self.storage.stat(self.uri) is not None

    def files(self) -> list[str]:
        return [self.uri]

    def begin(self, count: int) -> list[str]:
        """Where the workers write each piece."""
        return [
            self.driver.store.uri("jobs", self.driver.spec.job_id, "staged", f"{at}.parquet") for at in range(count)
        ]

    def publish(self, staged: list[Written]) -> None:
        uris = [file.uri for file in staged]
        with tempfile.TemporaryDirectory(prefix="rayxla-") as folder:
            paths = [Path(folder, str(index)) for index in range(len(uris))]
            in_parallel(lambda pair: self.storage.download(*pair), zip(uris, paths, strict=True), threads=4)
            schemas = (("the predictions", pq.read_schema(path)) for path in paths)
            schema = columns.common_schema(schemas, optional_columns=False).with_metadata(self.spec.origin)
            with pq.ParquetWriter(Path(folder, FILE_NAME), schema) as writer:
                for path in paths:
                    writer.write_table(columns.conform(pq.ParquetFile(path).read(), schema))
                    path.unlink()
                    self.driver.advanced()
            self.storage.upload(Path(folder, FILE_NAME), self.uri)
        in_parallel(lambda uri: self.storage.delete([uri]), uris)
