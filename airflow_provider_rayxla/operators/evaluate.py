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
    """Runs a checkpoint's `test_step`, else its `validation_step`, over a split, and measures each metric's noise.

    The model's code comes from the checkpoint. A `baseline` is scored in the same job. Returns `metrics` with their
    `intervals`, `baseline_metrics`, `differences`, the worst `slices`, `report_uri`, and what was scored on which rows.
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
