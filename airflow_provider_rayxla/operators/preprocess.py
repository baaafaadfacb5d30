"""Preprocessing into the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.operators.base import Duration
from airflow_provider_rayxla.operators.store_base import BaseStoreJobOperator, Code
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import RayXLAError

if TYPE_CHECKING:
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayPreprocessOperator(BaseStoreJobOperator):
    """Turns source files or tables into Parquet shards in the store, processing only what the cache does not have.

    Returns `dataset_uri`, `state_uri`, `cache`, `rows_by_split`, `files_processed`, `files_reused`, `source_version`,
    `joins` and `job_id`.
    """

    template_fields: Sequence[str] = (
        *("source", "missing_ok", "format", "read_options", "transform", "transform_kwargs", "batch_format"),
        *("fit", "fit_kwargs", "state_from", "splits", "split_hash_by", "cache_version", "refresh"),
        *("source_conn_id", "split_time_by", "split_null_times", "split_end", "extend_from", "feature_columns"),
        *("joins", "group_by", "order_by", "lookback", "allow_batch_dependence", "row_schema"),
        *BaseStoreJobOperator.template_fields,
    )
    products = ("dataset_uri",)

    def __init__(
        self,
        *,
        source: Any,
        missing_ok: bool | str = False,
        format: str | None = None,
        read_options: Json | str | None = None,
        transform: Code | None = None,
        transform_kwargs: Json | str | None = None,
        batch_format: str = "pandas",
        fit: Code | None = None,
        fit_kwargs: Json | str | None = None,
        state_from: str | Json | None = None,
        splits: Mapping[str, float | str | date | None] | str | None = None,
        split_hash_by: str | Sequence[str] | None = None,
        cache_version: str | int | None = None,
        refresh: bool | str = False,
        source_conn_id: str | None = None,
        split_time_by: str | None = None,
        split_null_times: str | None = None,
        split_end: str | date | None = None,
        extend_from: str | Json | None = None,
        feature_columns: str | Sequence[str] | None = None,
        joins: Sequence[Mapping[str, Any]] | str | None = None,
        group_by: str | Sequence[str] | None = None,
        order_by: str | Sequence[str] | None = None,
        lookback: Duration | None = None,
        allow_batch_dependence: bool | str = False,
        row_schema: Code | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.missing_ok = missing_ok
        self.format = format
        self.read_options = read_options
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.batch_format = batch_format
        self.fit = fit
        self.fit_kwargs = fit_kwargs
        self.state_from = state_from
        self.splits = splits
        self.split_hash_by = split_hash_by
        self.cache_version = cache_version
        self.refresh = refresh
        self.source_conn_id = source_conn_id
        self.split_time_by = split_time_by
        self.split_null_times = split_null_times
        self.split_end = split_end
        self.extend_from = extend_from
        self.feature_columns = feature_columns
        self.joins = joins
        self.group_by = group_by
        self.order_by = order_by
        self.lookback = lookback
        self.row_schema = row_schema
        self.allow_batch_dependence = allow_batch_dependence

    def planner(self, inputs: Inputs) -> Plan:
        from airflow_provider_rayxla.planning import preprocess

        return preprocess.plan(inputs)

    def result_type(self) -> type:
        from airflow_provider_rayxla.protocol.preprocess import PreprocessResult

        return PreprocessResult

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        # With a timetable of data intervals, the logical date is the start of the interval: the run of 8 January covers
        # all of that day. The planner then needs the interval's end.
        start, end = context.get("data_interval_start"), context.get("data_interval_end")
        if end is not None and start == context.get("logical_date"):
            inputs = replace(inputs, interval_end=end.isoformat())
        return super().plan_job(inputs, context)

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        from airflow_provider_rayxla.store.datasets.dataset import Dataset

        # After a cache hit, planning has already published the dataset for the UI. An error in reading it here is
        # ignored, because only the Training tab needs it.
        if job_id:
            with suppress(RayXLAError):
                self.show_dataset(context, Dataset.open(self.open_store().storage, value["dataset_uri"]))
        return super().finish(context, value, job_id)
