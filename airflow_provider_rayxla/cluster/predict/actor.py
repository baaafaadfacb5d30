"""An actor that turns one piece of prepared rows into one file of predictions."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from airflow_provider_rayxla.cluster.predict.pieces import Piece, Written, profile_output, write
from airflow_provider_rayxla.cluster.preprocess.shard_reader import read_shard
from airflow_provider_rayxla.cluster.runtime import lone_worker
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.models.scoring import Scorer
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.upstream import private_names
from airflow_provider_rayxla.upstream.lightning import old_imports
from airflow_provider_rayxla.usercode import building


class PredictingActor:
    """Each actor is a worker group of one. It sets up when called, since Ray Data retries a failing constructor."""

    def __init__(
        self, payload: Payload[PredictSpec], inputs: list[str], pieces: dict[str, Piece], mailbox: Any
    ) -> None:
        self.payload, self.inputs, self.pieces, self.storage = payload, inputs, list(pieces.items()), Storage()
        self.link = Link(mailbox, os.getpid())

    def _start(self) -> None:
        lone_worker.assign(self.payload.spec.shape, self.payload.root)
        device, group = process.current().device, process.current().group
        if device.xla or process.current().problem:
            process.start()
        else:
            private_names.require(["torch", "lightning", "torchmetrics"], device)
        device.watch_compile_cache(self.storage, group, 0)
        old_imports.redirect()
        building.import_all(self.payload.imports)

    @cached_property
    def _scorer(self) -> Callable[[pa.Table, list[str], list[str], int], pa.Table]:
        self._start()
        # Imported late, because torch-xla reads the variables that were just set.
        with process.importing():
            from airflow_provider_rayxla.cluster.predict.session import Session
            from airflow_provider_rayxla.cluster.trainer.trained import build_predictor
            from airflow_provider_rayxla.usercode.batching import Batching, make_collate

        size = self.payload.spec.global_batch_size // self.payload.spec.shape.num_workers
        if self.payload.spec.predictor:
            own, own_size = build_predictor(self.payload), None if self.payload.spec.all_at_once else size
            return lambda table, inputs, keep, start: own.predict(table, inputs, keep, own_size)
        batching = Batching(self.payload.metadata.seed, 0, make_collate(self.payload.spec.model))
        session = Session(self.payload)

        def step(given: dict[str, Any], first: int) -> Any:
            self.link.tick()
            return session.predict(batching(given, training=False, epoch=0, step=first))

        return Scorer(step, self.payload.metadata.contract, size, pad=process.current().device.xla)

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        with typed(" while predicting"):
            return pa.Table.from_pylist([asdict(self._predict(*self.pieces[index])) for index in batch["id"]])

    def _predict(self, uri: str, piece: Piece) -> Written:
        table = pa.concat_tables(read_shard(self.storage, shard)[start:stop] for shard, start, stop in piece)
        spec, score = self.payload.spec, self._scorer
        with building.giving_columns(of_script=bool(spec.model.script) and not spec.predictor):
            predictions = score(table, self.inputs, spec.keep_columns, piece[0][1])
        written = write(self.storage, uri, predictions.replace_schema_metadata(spec.origin))
        return replace(written, profile=json.dumps(profile_output(predictions, spec.keep_columns).to_json()))
