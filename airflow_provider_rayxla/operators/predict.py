"""Batch prediction with a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator

if TYPE_CHECKING:
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayXLAPredictOperator(BaseDeviceOperator):
    """Predicts for raw rows or a dataset, and writes Parquet. The model's code and transform come from the checkpoint.

    Returns `predictions_uri`, which is a folder: the predictions are its file `predictions.parquet`, or with
    `single_file=False` its parts. Only for an `output_uri` that ends in `.parquet` is it that file itself. It also
    returns `rows`, `checkpoint_uri`, `joins`, `job_id`, and `statistics_uri` for a data check. If `checkpoint` was an
    alias, `model_version` is the version that it stood for.

    :param checkpoint: A training task's result, a checkpoint's URI, an alias, or a version such as
        `delay@production:3`.
    :param as_of: Take the [version of the alias](promotion.md#versions-and-assets) that was in use at this time.
    :param source: Raw [files](sources.md) or a [table](tables.md), which are prepared with the checkpoint's own
        transform. Give this or `dataset`.
    :param dataset: A preprocessing task's result, instead of `source`.
    :param feature_columns: The raw columns that [the rows must have](prediction.md#what-the-rows-must-be). `None` takes
        those that were recorded with the model.
    :param keep_columns: Columns to [copy to the output](prediction.md#matching-predictions-to-rows), such as an id.
    :param global_batch_size: Rows in a batch, summed over all workers. `None` takes the size that the checkpoint was
        trained with.
    :param output_prefix: Each prediction writes a new folder under it. `None` means `<store>/predictions`.
    :param output_uri: A [fixed place](prediction.md#in-a-batch-job) instead, which a rerun replaces at once.
    :param single_file: With `False`, the workers write [several parts](prediction.md#in-a-batch-job) instead of one
        file.
    :param source_conn_id: A [connection for the sources](connections.md#sources-with-a-connection-of-their-own). `None`
        takes the store's.
    :param allow_changed_model: Use a model although it [no longer answers as in its training](prediction.md#the-proof).
    :param allow_unmatched_rows: Accept rows of which [far more find no match](features.md#at-prediction) in a joined
        table than in training.
    :param history: [Earlier raw rows](features.md#history), in any form that `source` takes. A model with `order_by`
        needs them.
    :param join_sources: For each of the model's joins, another source for its table, or `None` to keep training's.
    :param skip_row_schema: Do not apply the model's [`row_schema`](data-checks.md#rules-of-your-own).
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
