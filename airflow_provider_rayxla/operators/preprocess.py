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
    """Turns source files or a table into a dataset in the store. It processes only what the cache does not have.

    Returns `dataset_uri`, `state_uri`, `cache` (`hit`, `partial` or `miss`), `rows_by_split`, `files_processed`,
    `files_reused`, `source_version` (null for plain files), `joins` and `job_id` (null on a hit).

    :param source: The [files](sources.md) or a [table](tables.md), or a dict of them by split.
    :param missing_ok: Allow an entry of `source` that matches no file.
    :param format: The files' [format](sources.md#formats), or `delta` or `iceberg`. With `None`, each file's name
        tells.
    :param read_options: [How to read a file](sources.md#read_options) that could be read in more than one way, or a
        table's [version and filter](tables.md).
    :param transform: A function or class that prepares the rows, which are then [cached](preprocessing.md). `None`
        caches them as read.
    :param transform_kwargs: Keywords for `transform`.
    :param batch_format: What the transform gets: `pandas`, `pyarrow` or `numpy`.
    :param fit: A function that learns a [state](preprocessing.md#transform-and-fit) for the transform, such as a
        vocabulary, from the training rows.
    :param fit_kwargs: Keywords for `fit`.
    :param state_from: A dataset, checkpoint or alias whose state is reused instead of running `fit`.
    :param extend_from: A dataset, checkpoint or alias whose state `fit` gets as `previous=`, to [append to
        it](preprocessing.md#a-vocabulary-that-grows).
    :param splits: Each split's share of the rows, which add up to 1; or with `split_time_by`, its start. With `None`,
        all rows are `train`, unless `source` is a dict.
    :param split_hash_by: The columns that decide a row's split. With `None`, all of the file's own do.
    :param split_time_by: A column of dates or times that [decides a row's split](preprocessing.md#by-time).
    :param split_null_times: Where a row without a time goes: a split's name, or `drop`. With `None` it is an error.
    :param split_end: With `split_time_by`, where the last split ends. `None` is the time that the DAG run is for.
    :param feature_columns: The raw columns that [a prediction
        needs](preprocessing.md#the-columns-that-a-prediction-needs). `None` means all.
    :param joins: Tables that are [joined](features.md#joins) to the rows before `fit` and the transform.
    :param group_by: Columns whose rows the transform gets [together](features.md#groups), across files and splits.
    :param order_by: The columns by which each group's rows are sorted.
    :param lookback: [How far back](features.md#lookback) in `order_by` a row's features reach. `None` is no limit.
    :param allow_batch_dependence: Accept a transform whose result for a row [depends on its
        batch](features.md#transforms-that-depend-on-their-batch).
    :param row_schema: A [pandera schema](data-checks.md#rules-of-your-own) that raw rows must meet, here and at
        prediction.
    :param cache_version: Change it to rebuild the cache after [a change that it cannot
        see](preprocessing.md#what-causes-a-miss), such as data that the transform downloads.
    :param refresh: Process every file again.
    :param source_conn_id: A [connection for the sources](connections.md#sources-with-a-connection-of-their-own). `None`
        takes the store's.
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
