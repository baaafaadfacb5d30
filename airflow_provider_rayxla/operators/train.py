"""Training a LightningModule."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.links.job import RayJobLink
from airflow_provider_rayxla.links.mlflow import MlflowLink
from airflow_provider_rayxla.operators.mlflow import UsesMlflow
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, Code
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.task import TaskRef, Watch
from airflow_provider_rayxla.protocol.tracking import FINISHED, TrackedRun

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import TaskTry
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayXLATrainOperator(UsesMlflow, BaseDeviceOperator):
    """Trains a LightningModule, or runs a training script, on Ray Train workers. A retry resumes the run.

    Returns `checkpoint_uri`, `last_checkpoint_uri`, `metrics`, `epoch`, `step`, `resumed_from_step`, `run_uri`,
    `dataset_uri`, `artifacts_uri`, `job_id` and, with an `mlflow_conn_id`, `mlflow_run_id`.
    """

    template_fields: Sequence[str] = (
        *("model", "script", "model_kwargs", "object_args", "dataset", "global_batch_size", "shuffle"),
        *("collate", "collate_kwargs", "collate_workers", "sample_weight", "val_batch_size"),
        *("datamodule", "datamodule_kwargs", "trainer_kwargs", "seed", "strategy", "monitor", "metric_mode"),
        *("checkpoint_every", "keep_checkpoints", "warm_start", "allow_state_change", "resume_from", "resume_on_retry"),
        *("max_failures", "skip_if_unchanged", "checkpoint_format", "predictor", "mlflow_conn_id"),
        *BaseDeviceOperator.template_fields,
    )
    operator_extra_links = (RayJobLink(), MlflowLink())
    products = ("checkpoint_uri", "last_checkpoint_uri")

    def __init__(
        self,
        *,
        model: Code | None = None,
        script: Sequence[Any] | str | None = None,
        predictor: Code | None = None,
        model_kwargs: Json | str | None = None,
        object_args: Mapping[str, Any] | str | None = None,
        dataset: Any = None,
        global_batch_size: int | str | None = None,
        shuffle: bool | str = True,
        collate: Code | None = None,
        collate_kwargs: Json | str | None = None,
        collate_workers: int | str | None = None,
        sample_weight: str | None = None,
        val_batch_size: int | str | None = None,
        datamodule: Code | None = None,
        datamodule_kwargs: Json | str | None = None,
        trainer_kwargs: Json | str | None = None,
        seed: int | str = 0,
        strategy: str = "ddp",
        monitor: str | None = None,
        metric_mode: str | Mapping[str, str] | None = None,
        checkpoint_every: int | timedelta | str | None = timedelta(minutes=10),
        keep_checkpoints: int | str = 3,
        checkpoint_format: str = "file",
        warm_start: Any = None,
        allow_state_change: bool | str = False,
        resume_from: Any = None,
        resume_on_retry: bool | str = True,
        max_failures: int | str = 3,
        skip_if_unchanged: bool | str = False,
        mlflow_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.script = script
        self.predictor = predictor
        self.model_kwargs = model_kwargs
        self.object_args = object_args
        self.dataset = dataset
        self.global_batch_size = global_batch_size
        self.shuffle = shuffle
        self.collate = collate
        self.collate_kwargs = collate_kwargs
        self.collate_workers = collate_workers
        self.sample_weight = sample_weight
        self.val_batch_size = val_batch_size
        self.datamodule = datamodule
        self.datamodule_kwargs = datamodule_kwargs
        self.trainer_kwargs = trainer_kwargs
        self.seed = seed
        self.strategy = strategy
        self.monitor = monitor
        self.metric_mode = metric_mode
        self.checkpoint_every = checkpoint_every
        self.keep_checkpoints = keep_checkpoints
        self.checkpoint_format = checkpoint_format
        self.warm_start = warm_start
        self.allow_state_change = allow_state_change
        self.resume_from = resume_from
        self.resume_on_retry = resume_on_retry
        self.max_failures = max_failures
        self.skip_if_unchanged = skip_if_unchanged
        self.mlflow_conn_id = mlflow_conn_id

    def planner(self, inputs: Inputs) -> Plan:
        from airflow_provider_rayxla.planning import train

        return train.plan(inputs)

    def result_type(self) -> type:
        from airflow_provider_rayxla.protocol.train import TrainResult

        return TrainResult

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        self.check_mlflow()
        plan = super().plan_job(inputs, context)
        self._dataset_uri = inputs.seen.dataset.uri if inputs.seen.dataset else None
        return plan

    def watch(self, task: TaskRef, plan: Plan, deadline: float | None) -> Watch:
        return replace(
            super().watch(task, plan, deadline), mlflow_conn_id=self.mlflow, run_uri=plan.memo.get("run_uri")
        )

    def announce(self, task_try: TaskTry, watch: Watch) -> None:
        from airflow_provider_rayxla.checkpoints.runs import Run
        from airflow_provider_rayxla.execution.tracking import Tracker

        if self.mlflow and watch.run_uri:
            run, url = Run(self.open_store(), watch.run_uri), getattr(task_try.context["ti"], "log_url", None)
            started_at = earlier.started_at if (earlier := run.tracked()) else time.time()
            arguments = xcom.masked(self._facts.arguments)
            run.write_tracked(TrackedRun(watch.task, watch.job_id, arguments, self._dataset_uri, started_at, url))
            Tracker(self.mlflow, run, self.log, task_try.notes.set).update()

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        from airflow_provider_rayxla.checkpoints.runs import Run

        if not self.mlflow:
            return super().finish(context, value, job_id)
        run = Run(self.open_store(), value["run_uri"])
        if (tracked := run.tracked()) and tracked.status != FINISHED:
            run.write_tracked(replace(tracked, status=FINISHED, ended_at=time.time()))
        run_id = self.mirror_model(context, value["checkpoint_uri"]) or run.mlflow_run_id()
        return super().finish(context, {**value, "mlflow_run_id": run_id}, job_id)
