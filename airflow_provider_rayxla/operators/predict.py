"""Batch prediction with a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator

if TYPE_CHECKING:
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayXLAPredictOperator(BaseDeviceOperator):
    """Runs a checkpoint's `predict_step` over raw `source` or a `dataset`, and writes Parquet.

    The model's code and transform come from the checkpoint. A new folder holds one file, or with `single_file=False`
    parts and then a `_SUCCESS` marker. With `output_uri`, the file replaces that of an earlier run. Returns
    `predictions_uri`, `rows`, `checkpoint_uri`, `model_version`, `joins`, `statistics_uri` and `job_id`.
    """

    template_fields: Sequence[str] = (
        *("checkpoint", "source", "dataset", "keep_columns", "global_batch_size", "output_prefix", "single_file"),
        *("source_conn_id", "feature_columns", "as_of", "output_uri", "allow_changed_model"),
        *("history", "join_sources", "allow_unmatched_rows", "skip_row_schema"),
        *BaseDeviceOperator.template_fields,
    )
    products = ("predictions_uri",)

    def __init__(
        self,
        *,
        checkpoint: Any,
        source: Any = None,
        dataset: Any = None,
        keep_columns: str | Sequence[str] | None = None,
        global_batch_size: int | str | None = None,
        output_prefix: str | None = None,
        single_file: bool | str = True,
        source_conn_id: str | None = None,
        feature_columns: str | Sequence[str] | None = None,
        as_of: str | date | None = None,
        output_uri: str | None = None,
        allow_changed_model: bool | str = False,
        history: Any = None,
        join_sources: Sequence[Any] | str | None = None,
        allow_unmatched_rows: bool | str = False,
        skip_row_schema: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.checkpoint = checkpoint
        self.source = source
        self.dataset = dataset
        self.keep_columns = keep_columns
        self.global_batch_size = global_batch_size
        self.output_prefix = output_prefix
        self.single_file = single_file
        self.source_conn_id = source_conn_id
        self.feature_columns = feature_columns
        self.as_of = as_of
        self.allow_changed_model = allow_changed_model
        self.output_uri = output_uri
        self.history = history
        self.join_sources = join_sources
        self.allow_unmatched_rows = allow_unmatched_rows
        self.skip_row_schema = skip_row_schema

    def planner(self, inputs: Inputs) -> Plan:
        from airflow_provider_rayxla.planning import predict

        return predict.plan(inputs)

    def result_type(self) -> type:
        from airflow_provider_rayxla.protocol.predict import PredictResult

        return PredictResult
