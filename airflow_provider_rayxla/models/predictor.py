"""What `checkpoint.predictor()` returns: a model that prepares raw rows as in its training, and predicts for them."""

import gc
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.data import readers
from airflow_provider_rayxla.data.prepare import batches, transform_proof
from airflow_provider_rayxla.data.prepare.grouped import HISTORY, GroupPreparer
from airflow_provider_rayxla.data.prepare.preparation import Preparer
from airflow_provider_rayxla.data.prepare.row_schema import RowSchema
from airflow_provider_rayxla.data.schema import columns, raw_types
from airflow_provider_rayxla.data.sources.recovery import recover
from airflow_provider_rayxla.data.sources.training_rows import training_rows
from airflow_provider_rayxla.models import raw_input
from airflow_provider_rayxla.models.cpu_model import CpuModel
from airflow_provider_rayxla.models.joined_tables import JoinedTables, Sources
from airflow_provider_rayxla.models.scoring import Scorer, model_inputs
from airflow_provider_rayxla.models.user_predictor import UserPredictor
from airflow_provider_rayxla.protocol.contract import Contract
from airflow_provider_rayxla.protocol.dataset import Recipe, check_history
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError
from airflow_provider_rayxla.protocol.secrets import check_variables
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode, archived_code
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from airflow_provider_rayxla.usercode.building import giving_columns
from airflow_provider_rayxla.usercode.seeding import seeded
from airflow_provider_rayxla.usercode.transform import load_transform

# A forked child, such as a worker of `gunicorn --preload`, lacks the threads of its parent's OpenMP pool, and would
# wait for them for ever. With one thread, PyTorch does not use the pool.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _as_names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(() if names is None else names))


def _in_folder_of(code: ArchivedCode | None) -> AbstractContextManager[None]:
    """Code that came with data files runs in their folder, as it does in a job, so that relative paths find them.

    Other code leaves the service's current folder alone, and so need not wait for other predictors.
    """
    return code.entered() if code and code.has_data_files else nullcontext()


def _step(model: CpuModel, batching: Batching, given: dict[str, Any], first: int) -> Any:
    return model.predict(batching(given, training=False, epoch=0, step=first))


def _training_rows(checkpoint: Checkpoint, contract: Contract, tables: JoinedTables) -> Iterator[pa.Table]:
    with suppress(SourceError):
        for rows in training_rows(checkpoint.storage, checkpoint.own_record().dataset_uri, contract.raw):
            yield tables.join(rows, checks_matches=False)


def _free(model: object) -> None:
    """A model and its Trainer refer to each other. Python may take hours to collect such a cycle, however large."""
    vars(model).clear()
    gc.collect()


class Predictor:
    """Gives for raw rows what `RayXLAPredictOperator` gives. Calls from several threads take turns."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        batch_size: int | None = None,
        feature_columns: str | Sequence[str] | None = None,
        *,
        verifies: bool = True,
        join_sources: Sources | None = None,
        allow_unmatched_rows: bool = False,
        skip_row_schema: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ConfigurationError(f"batch_size is {batch_size}, but must be at least 1.")
        record = checkpoint.own_record()
        self.checkpoint_uri, self._lock = checkpoint.uri, threading.Lock()
        contract = record.contract or Contract()
        if record.recipe and not record.contract:
            contract, warning = recover(checkpoint.storage, record)
            warnings.warn(warning, stacklevel=3)
        trained = replace(record.recipe or Recipe(), contract=contract)
        self._contract = contract
        self._recipe = recipe = trained.for_prediction(_as_names(feature_columns))
        check_variables(recipe.preparation.variables)
        self._tables = JoinedTables(checkpoint.storage, recipe.preparation.joins, contract, join_sources)
        self._checks_matches = not allow_unmatched_rows
        transform_uri = recipe.preparation.code_uri or record.code_uri
        self._transform_code = archived_code(checkpoint.storage, transform_uri, self) if transform_uri else None
        of_class = predictors.find(checkpoint)
        self._of_script = bool(record.script) and not of_class
        code_uri = of_class.code_uri if of_class else record.code_uri
        self._model_code = archived_code(checkpoint.storage, code_uri, self) if code_uri else None
        with _in_folder_of(self._transform_code), seeded(record.seed):
            transform = load_transform(
                checkpoint.storage, recipe.preparation, self._transform_code, lenient=record.lenient_arguments
            )
            real_rows = partial(_training_rows, checkpoint, contract, self._tables)
            kind = GroupPreparer if recipe.preparation.grouping else Preparer
            self._preparer = kind(recipe, contract.raw, transform, real_rows)
            has_schema = recipe.preparation.row_schema and not skip_row_schema
            self._row_schema = RowSchema(recipe, contract.raw, self._transform_code) if has_schema else None
            if verifies:
                transform_proof.verify(checkpoint.storage, self._preparer)
        # Nothing here may refer back to the predictor, so that dropping it frees the model at once.
        self._score: Callable[[pa.Table, list[str], list[str]], pa.Table]
        with _in_folder_of(self._model_code):
            if of_class:
                own = UserPredictor(checkpoint, of_class, self._model_code)
                weakref.finalize(self, _free, own).atexit = False
                if verifies:
                    own.verify()
                self._score, self._takes_any_column = partial(own.predict, batch_size=batch_size), True
            else:
                model = CpuModel(checkpoint, verifies=verifies)
                weakref.finalize(self, _free, model).atexit = False
                batching = Batching(record.seed, 0, make_collate(record, self._model_code))
                size = batch_size or record.global_batch_size or 32
                self._score = Scorer(partial(_step, model, batching), contract, size, pad=False)
                self._takes_any_column = bool(batching.collate)

    def refresh(self) -> None:
        """Read the joined tables as they are now. Other threads may go on predicting meanwhile."""
        self._tables.refresh()

    def predict(self, rows: Any, keep_columns: str | Sequence[str] | None = None, history: Any = None) -> pd.DataFrame:
        """`rows` is a DataFrame, an Arrow table, a list of dicts, or one dict, and so is their `history`. The result
        has the `keep_columns` and then what `predict_step` returns, for each row that the transform returns."""
        keep = _as_names(keep_columns)
        check_history(self._recipe.preparation.grouping, is_given=history is not None)
        with self._lock:
            with _in_folder_of(self._transform_code):
                prepared = self._prepared(rows, keep, history)
            if not len(prepared):
                return pd.DataFrame(columns=keep)
            inputs = model_inputs(
                columns.describe(prepared), keep, collated=self._takes_any_column, of_script=self._of_script
            )
            with _in_folder_of(self._model_code), giving_columns(of_script=self._of_script):
                return batches.to_frame(self._score(prepared, inputs, keep))

    def _prepared(self, rows: Any, keep: list[str], history: Any) -> pa.Table:
        # A DataFrame may be able to skip the conversion to Arrow and back, which is much of a small request's time.
        plain = isinstance(rows, pd.DataFrame) and len(rows) and not keep and not self._recipe.preparation.key_columns
        plain = plain and not self._row_schema and "null_values" not in self._recipe.reading.read_options
        if plain and (prepared := self._preparer.of_frame(rows, self._conformed)) is not None:
            return prepared
        wanted = self._preparer.reads(keep)
        if not len(table := self._conformed(rows, wanted)):
            return table
        table = self._tables.join(table, checks_matches=self._checks_matches)
        if self._row_schema:
            self._row_schema.check(table)
        if not isinstance(self._preparer, GroupPreparer):
            return self._preparer(table, keep)
        tables = [self._preparer.select(table, keep, is_history=False)]
        if len(earlier := self._conformed([] if history is None else history, wanted)):
            tables.insert(
                0, self._preparer.select(self._tables.join(earlier, checks_matches=False), keep, is_history=True)
            )
        return self._preparer.prepare(tables, np.repeat([HISTORY, 0], [len(earlier), len(table)]), keep).rows

    def _conformed(self, rows: Any, wanted: set[str] | None = None) -> pa.Table:
        options, contract = self._recipe.reading.read_options, self._contract
        table = readers.with_nulls(raw_input.to_table(rows, wanted), options)
        return raw_types.conform(table, contract.raw, options, lenient=not contract.complete)
