"""Predictions as a folder of parts, which the workers write. The driver reads none, and writes only the marker."""

from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayxla.cluster.predict import pieces
from airflow_provider_rayxla.cluster.predict.pieces import Written
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.errors import JobFailedError, name_some
from airflow_provider_rayxla.store.backends.storage import in_parallel

MARKER = "_SUCCESS"


def _widen(root: str, schema: str, uri: str) -> Written:
    with typed(" while giving the predictions one schema"):
        storage = tasks.worker_store(root).storage
        table = pq.ParquetFile(pa.py_buffer(storage.read(uri))).read()
        widened = columns.conform(table, columns.decode_schema(schema))
        return pieces.write(storage, uri, widened.replace_schema_metadata(table.schema.metadata))


class Parts:
    def __init__(self, driver: Driver, folder: str) -> None:
        self.driver, self.storage, self.folder = driver, driver.store.storage, folder

    def is_published(self) -> bool:
        return self.storage.stat(f"{self.folder}/{MARKER}") is not None

    def files(self) -> list[str]:
        return list(self._sizes())

    def begin(self, count: int) -> list[str]:
        """The URI for each piece. An earlier try may have divided the rows differently, so its parts are deleted."""
        in_parallel(lambda uri: self.storage.delete([uri]), self._sizes())
        digits = max(5, len(str(count - 1)))
        return [f"{self.folder}/part-{at:0{digits}d}.parquet" for at in range(count)]

    def publish(self, parts: list[Written]) -> None:
        expected = {part.uri: part.size for part in self._in_one_schema(parts)}
        # A worker that Ray considers lost may still have written a part.
        if odd := {uri for uri, _ in expected.items() ^ self._sizes().items()}:
            raise JobFailedError(
                f"The parts are not as the workers left them, so there is no {MARKER}: {name_some(sorted(odd), 3)}. "
                "Run the task again."
            )
        self.storage.write(f"{self.folder}/{MARKER}", b"")

    def _sizes(self) -> dict[str, int]:
        return {entry.uri: entry.size for entry in self.storage.list(f"{self.folder}/part-")}

    def _in_one_schema(self, parts: list[Written]) -> list[Written]:
        """Readers force all files into the first one's schema, so tasks write the narrower parts again."""
        schemas = map(columns.decode_schema, dict.fromkeys(part.schema for part in parts))
        schema = columns.common_schema((("the predictions", one) for one in schemas), optional_columns=False)
        narrow = [part.uri for part in parts if columns.decode_schema(part.schema) != schema]
        widened = {}
        for _, part in tasks.each(partial(_widen, self.driver.store.root, columns.encode_schema(schema)), narrow):
            widened[part.uri] = part
            self.driver.advanced()
        return [widened.get(part.uri, part) for part in parts]
