"""The user's predictor class: building it from a run's files, checking its proof, and calling it."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from airflow_provider_rayxla.checkpoints import predictors, reading
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint, plain_metrics
from airflow_provider_rayxla.data.prepare.batches import to_frame
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.dataset import CARRIED
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.protocol.model import PredictorRecord
from airflow_provider_rayxla.protocol.proof import RowsProof
from airflow_provider_rayxla.store import object_arguments
from airflow_provider_rayxla.store.private_folders import folder_for
from airflow_provider_rayxla.upstream import pytorch, standard_library
from airflow_provider_rayxla.upstream.lightning.scripts import trainers_for_inference
from airflow_provider_rayxla.usercode import building, replay
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode
from airflow_provider_rayxla.usercode.seeding import seeded

# A forecaster may refuse a few rows, as too short a history. Then more are tried.
_PROOF_ROWS = (32, 1024, 32768)
_MOST_PROOF_BYTES = 4 << 20
# A GPU may multiply with ten bits of precision.
_TOLERANCE_ON_A_GPU = 1e-2
_ROWS_TO_CHECK_ORDER = 16


class UserPredictor:
    """`instance` is the user's object. Its class comes from `code`, or else from this process's own path.

    A Trainer that it makes, as some libraries do to predict, uses the `accelerator` and writes nothing.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        record: PredictorRecord,
        code: ArchivedCode | None = None,
        accelerator: str = "cpu",
    ) -> None:
        self.checkpoint, self.record, self._accelerator = checkpoint, record, accelerator
        self._order_is_checked = False
        metadata, folder = checkpoint.own_record(), folder_for(self)
        if record.files:
            object_arguments.download(checkpoint.storage, "the predictor's files", record.files, folder)
        if not (folder / "model.ckpt").exists():
            reading.download(checkpoint, folder / "model.ckpt")
        # A library's own files may be pickles that name the user's modules. Some libraries also seed by a variable.
        shadowing = code.shadowing_host() if code else nullcontext()
        with seeded(metadata.seed), shadowing, standard_library.environment_variables():
            building.import_all(metadata.imports, code)
            kind = building.resolve(record.reference, "predictor", code)
            building.check_call(kind, [], "its folder", 1)
            with trainers_for_inference(accelerator), pytorch.xla_tensors_on_cpu():
                self.instance = kind(folder)
        self._method("predict")

    def _method(self, name: str) -> Any:
        if not callable(method := getattr(self.instance, name, None)):
            raise ConfigurationError(f"The predictor {self.record.reference} has no method {name}(rows).")
        return method

    def _call(self, name: str, rows: pa.Table, kind: Any, expected: str) -> Any:
        with trainers_for_inference(self._accelerator):
            # The frame is a copy, since Arrow's memory is read-only and the method may change its rows.
            result = self._method(name)(to_frame(rows).copy())
        if not isinstance(result, kind):
            raise ConfigurationError(
                f"{self.record.reference}.{name} returned {type(result).__name__}, but must return {expected}."
            )
        return result

    def score(self, rows: pa.Table) -> dict[str, float | None]:
        metrics = self._call("score", rows, Mapping, "a dict of metrics")
        return plain_metrics({str(name): value for name, value in metrics.items()})

    def _predict(self, rows: pa.Table) -> pd.DataFrame:
        return self._call("predict", rows, pd.DataFrame, "a DataFrame")

    def _answers(self, rows: pa.Table) -> pa.Table:
        return columns.from_batch(self._predict(rows))

    def prove(self, rows: pa.Table) -> RowsProof | None:
        """What it predicts for the first of these rows, or None if it cannot predict for so few."""
        tolerance = _TOLERANCE_ON_A_GPU if torch.cuda.is_initialized() else replay.ROUNDING
        most = max(1, _MOST_PROOF_BYTES * len(rows) // max(rows.nbytes, 1))
        for count in sorted({min(count, most, len(rows)) for count in _PROOF_ROWS}):
            some = rows.take(np.arange(count))
            with suppress(Exception):
                proof = replay.record(partial(self._answers, some), tolerance)
                if any(answer.values for answer in proof.answers.values()):
                    return RowsProof(replay.encode_rows(some), proof, self.record.dependencies)
        return None

    def verify(self) -> bool:
        """Raise `ChangedModelError` unless it answers as it did. Returns False if it has no proof yet."""
        if (found := predictors.find_proof(self.checkpoint)) is None:
            return False
        on_gpu = self._accelerator != "cpu" or torch.cuda.is_initialized()
        proof = replace(found.proof, tolerance=_TOLERANCE_ON_A_GPU) if on_gpu else found.proof
        run = partial(self._answers, replay.decode_rows(found.rows))
        replay.verify(proof, run, f"The predictor {self.record.reference}", found.dependencies)
        return True

    def predict(self, table: pa.Table, inputs: list[str], keep: Sequence[str], batch_size: int | None) -> pa.Table:
        """The predictions for the `inputs` of `table`. Without a `batch_size`, the class gets all rows at once."""
        size = batch_size or len(table)
        parts = [self._with_kept(table.slice(at, size), inputs, keep) for at in range(0, len(table), size)]
        return columns.concatenate([("a batch", part) for part in parts], optional_columns=False)

    def _with_kept(self, table: pa.Table, inputs: list[str], keep: Sequence[str]) -> pa.Table:
        frame = self._predict(table.select(inputs))
        output = columns.from_batch(frame)
        wanted = [name for name in dict.fromkeys(keep) if name not in output.column_names]
        if not wanted:
            return output
        origins = _origins(frame, len(table))
        if origins is None or not self._keeps_order(table.select(inputs), output, origins):
            raise DataError(
                f"keep_columns has {name_some(map(repr, wanted))}, but it cannot be seen which row each prediction of "
                f"{self.record.reference} is for. Let its predict return that column."
            )
        for name in reversed(wanted):
            values = table[CARRIED + name if CARRIED + name in table.column_names else name]
            output = output.add_column(0, name, values.take(origins))
        return output

    def _keeps_order(self, rows: pa.Table, output: pa.Table, origins: Any) -> bool:
        """Whether some of the rows get the same predictions in the reverse order, as they would not after a sort."""
        if self._order_is_checked or len(rows) < 2 or not len(output):
            return True
        chosen = np.linspace(len(output) - 1, 0, min(len(output), _ROWS_TO_CHECK_ORDER)).astype(np.int64)
        frame = self._predict(rows.take(origins[chosen]))
        if (again := _origins(frame, len(chosen))) is None or len(again) != len(chosen):
            return False
        if not replay.are_same(output.take(chosen[again]), columns.from_batch(frame)):
            return False
        self._order_is_checked = len(chosen) == _ROWS_TO_CHECK_ORDER
        return True


def _origins(output: pd.DataFrame, rows: int) -> Any:
    """The position of each prediction's row, by the output's index. None if the index does not tell."""
    index = output.index
    if not len(index):
        return np.zeros(0, np.int64)
    is_new = index.equals(pd.RangeIndex(len(index)))
    fits = index.dtype.kind == "i" and index.is_unique and index.min() >= 0 and index.max() < rows
    return index.to_numpy() if fits and index.name is None and (len(index) == rows or not is_new) else None
