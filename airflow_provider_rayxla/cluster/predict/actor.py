"""A Ray Data actor that turns one shard of prepared rows into one staged file of predictions."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.devices.versions import installed
from airflow_provider_rayxla.protocol.dataset import CARRIED, Shard
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.rows import columns
from airflow_provider_rayxla.rows.arrays import to_numpy
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.xla import process

# A shard, a run of its rows, and the URI for their predictions.
Piece = tuple[Shard, int, int, str]


def _named(outputs: Any, rows: int) -> dict[str, Any]:
    """What `predict_step` returned, as columns with one entry per row."""
    if isinstance(outputs, Mapping):
        named = {str(name): values for name, values in outputs.items()}
    elif isinstance(outputs, tuple | list) and all(getattr(item, "ndim", 0) and len(item) == rows for item in outputs):
        named = {f"prediction_{index}": values for index, values in enumerate(outputs)}
    else:
        named = {"prediction": outputs}
    for name, values in named.items():
        if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) != rows:
            found = tuple(values.shape) if hasattr(values, "shape") else type(values).__name__
            raise ConfigurationError(
                f"predict_step gave {found} as {name!r} for {rows} rows. Return one entry per row."
            )
    # Parquet and NumPy have no bfloat16.
    return {n: v.float() if "bfloat16" in str(getattr(v, "dtype", "")) else v for n, v in named.items()}


class Predictor:
    """Each actor is a group of one. It starts on its first call, since Ray Data retries a constructor that fails."""

    def __init__(self, payload: Payload[PredictSpec], inputs: list[str], pieces: list[Piece], mailbox: Any) -> None:
        self.payload, self.inputs, self.pieces, self.storage = payload, inputs, pieces, Storage()
        self.link = Link(mailbox, os.getpid())

    @cached_property
    def _model(self) -> tuple[Any, Any]:
        shape, host = self.payload.spec.shape, ray.util.get_node_ip_address()
        device = get_device(shape.device)
        worker = Worker(
            0,
            host=host,
            accelerator_ids=ray.get_runtime_context().get_accelerator_ids(),
            versions=installed(device.packages),
        )
        cache = f"{self.payload.root}/compiled"
        process.assign(
            shape.device,
            Group((worker,), process.free_ports(host), shape.devices_per_worker or 1, compile_cache=cache),
            0,
        )
        if device.xla or process.current().problem:
            process.start()
        building.import_all(self.payload.imports)
        # Imported late, because torch-xla reads the variables that were just set.
        with process.importing():
            from airflow_provider_rayxla.cluster.feed.loaders import Batching, make_collate
            from airflow_provider_rayxla.cluster.predict.session import Session

        batching = Batching(self.payload.metadata.seed, 0, make_collate(self.payload.spec.model))
        return Session(self.payload, self.storage), batching

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        with typed(" while predicting"):
            return {"rows": [self._stage(*self.pieces[index]) for index in batch["id"]]}

    def _stage(self, shard: Shard, start: int, stop: int, uri: str) -> int:
        table = read_shard(self.storage, shard).slice(start, stop - start)
        size = self.payload.spec.global_batch_size // self.payload.spec.shape.num_workers
        parts = [self._predict(table.slice(at, size), size, start + at) for at in range(0, len(table), size)]
        schema = columns.common_schema((("a batch", part.schema) for part in parts), optional_columns=False)
        output = pa.concat_tables(columns.conform(part, schema) for part in parts)
        for name in reversed(self.payload.spec.keep_columns):
            if name in output.column_names:
                raise ConfigurationError(f"{name!r} is both in keep_columns and returned by predict_step.")
            output = output.add_column(0, name, table[CARRIED + name if CARRIED + name in table.column_names else name])
        sink = pa.BufferOutputStream()
        pq.write_table(output, sink)
        self.storage.write(uri, sink.getvalue().to_pybytes())
        return len(output)

    def _predict(self, rows: pa.Table, size: int, step: int) -> pa.Table:
        session, batching = self._model
        # XLA compiles anew for each shape, so a short batch is filled up with copies of its last row.
        filled = rows.take(np.minimum(np.arange(size), len(rows) - 1)) if process.current().device.xla else rows
        given = {name: np.array(to_numpy(filled[name].combine_chunks())) for name in self.inputs}
        outputs = session.predict(batching(given, training=False, epoch=0, step=step))
        self.link.tick()
        return columns.from_batch(_named(outputs, len(filled))).slice(0, len(rows))
