"""Evaluating a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.links.job import RayJobLink
from airflow_provider_rayxla.links.mlflow import MlflowLink
from airflow_provider_rayxla.operators.mlflow import UsesMlflow
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, Code
from airflow_provider_rayxla.protocol.codec import Json

if TYPE_CHECKING:
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayXLAEvaluateOperator(UsesMlflow, BaseDeviceOperator):
    """Scores a checkpoint on a split, and measures each metric's noise. The model's code comes from the checkpoint.

    Returns `metrics`, `rows`, `checkpoint_uri`, `dataset_uri`, `split` and `job_id`. If the rows came from a DataModule
    without a `dataset`, `datamodule` names it. `scoring` says [on which batches](promotion.md#the-same-batches) the
    metrics were measured. `warning` says why the model was trained on some of these rows, or is null. The [intervals,
    the slices and the baseline](evidence.md#results) have keys of their own.

    :param checkpoint: A training task's result, a checkpoint's URI, an alias, or a version such as
        `delay@production:3`.
    :param as_of: Take the [version of the alias](promotion.md#versions-and-assets) that was in use at this time.
    :param missing_ok: Return null metrics if the alias does not exist yet.
    :param baseline: A second checkpoint or alias, which is scored on the same batches. An alias need not exist yet.
        `as_of` applies to it too.
    :param slice_by: Columns. Every metric is also given [for each of their values](evidence.md#slices).
    :param resample_by: Columns whose equal values mark [rows that belong together](evidence.md#intervals), such as a
        user.
    :param intervals: Measure each metric's [noise](evidence.md#intervals), which tests the model on the rows a second
        time.
    :param dataset: A preprocessing task's result. It may be `None` if a DataModule or the model itself loads the data.
    :param split: The split to evaluate.
    :param global_batch_size: Rows in a batch, which one worker gets whole. `None` is 256 for every model, or a
        DataModule's own size.
    :param datamodule: A `LightningDataModule`. `None` takes the checkpoint's, if it has one.
    :param datamodule_kwargs: Keywords for `datamodule`. If that is the checkpoint's, they override its own one by one.
    :param source_conn_id: A [connection for the sources](connections.md#sources-with-a-connection-of-their-own). `None`
        takes the store's.
    :param allow_changed_model: Use a model although it [no longer answers as in its training](prediction.md#the-proof).
    :param allow_unmatched_rows: Accept rows of which [far more find no match](features.md#at-prediction) in a joined
        table than in training.
    """

    template_fields: Sequence[str] = (
        *("checkpoint", "missing_ok", "dataset", "split", "global_batch_size", "datamodule", "datamodule_kwargs"),
        *("source_conn_id", "as_of", "allow_changed_model", "baseline", "slice_by", "resample_by", "intervals"),
        *("allow_unmatched_rows", "mlflow_conn_id"),
        *BaseDeviceOperator.template_fields,
    )
    operator_extra_links = (RayJobLink(), MlflowLink())

    def __init__(
        self,
        *,
        checkpoint: Any,
        baseline: Any = None,
        slice_by: str | Sequence[str] | None = None,
        resample_by: str | Sequence[str] | None = None,
        intervals: bool | str = True,
        missing_ok: bool | str = False,
        dataset: Any = None,
        split: str = "test",
        global_batch_size: int | str | None = None,
        datamodule: Code | None = None,
        datamodule_kwargs: Json | str | None = None,
        source_conn_id: str | None = None,
        as_of: str | date | None = None,
        allow_changed_model: bool | str = False,
        allow_unmatched_rows: bool | str = False,
        mlflow_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.checkpoint = checkpoint
        self.baseline = baseline
        self.slice_by = slice_by
        self.resample_by = resample_by
        self.intervals = intervals
        self.missing_ok = missing_ok
        self.dataset = dataset
        self.split = split
        self.global_batch_size = global_batch_size
        self.datamodule = datamodule
        self.datamodule_kwargs = datamodule_kwargs
        self.source_conn_id = source_conn_id
        self.as_of = as_of
        self.allow_changed_model = allow_changed_model
        self.allow_unmatched_rows = allow_unmatched_rows
        self.mlflow_conn_id = mlflow_conn_id

    def planner(self, inputs: Inputs) -> Plan:
        from airflow_provider_rayxla.planning import evaluate

        return evaluate.plan(inputs)

    def result_type(self) -> type:
        from airflow_provider_rayxla.protocol.evaluate import EvaluateResult

        return EvaluateResult

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        self.check_mlflow()
        return super().plan_job(inputs, context)

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        if self.mlflow and value["metrics"] is not None:
            self.mirror_model(context, value["checkpoint_uri"], value)
        named = {key: item for key, item in value.items() if item or key != "datamodule"}
        return super().finish(context, named, job_id)
