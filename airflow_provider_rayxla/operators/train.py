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

    Returns `checkpoint_uri`, with that checkpoint's `metrics`, `epoch` (from 0) and `step`. It also returns
    `last_checkpoint_uri`, `resumed_from_step` (or null), `run_uri`, `dataset_uri`, `job_id` and
    [`artifacts_uri`](checkpoints.md#logs-and-other-files).

    :param model: A `LightningModule` class, or a function that returns one. Give this or `script`.
    :param script: A file in `working_dir` and its arguments, which [builds the model and calls `fit`](scripts.md).
    :param predictor: A [class](libraries.md) that loads the trained model from the run's files, and predicts and scores
        with it.
    :param model_kwargs: [Keywords](arguments.md#keywords) for `model`.
    :param object_args: [Large arguments](arguments.md#object-arguments) for `model` or `script`, each as a file's URI.
    :param dataset: A preprocessing task's result, for the [feed](feed.md). Split `train` trains and `val` validates. A
        `script` gets its files instead.
    :param global_batch_size: Rows in a batch, summed over all workers. The feed needs it, and it must divide evenly
        over their devices.
    :param shuffle: Take the dataset's training rows in a new random order in each epoch.
    :param collate: A function that [turns rows into a batch](feed.md#batches-and-collate) on the workers. With `None`,
        a batch is a dict of tensors.
    :param collate_kwargs: Keywords for `collate`.
    :param collate_workers: How many [processes run `collate`](feed.md#batches-and-collate) on each worker. `None` goes
        by the worker's CPUs.
    :param val_batch_size: Rows in a validation batch of a `dataset`, which one worker gets whole. `None` is
        `global_batch_size`.
    :param sample_weight: A column. Training rows are [drawn in proportion to it](feed.md#drawing-rows-by-weight).
    :param datamodule: A `LightningDataModule` to use instead of the feed. With `dataset`, it gets `files={split:
        [Parquet URIs]}`. With neither, the model's own loaders are used.
    :param datamodule_kwargs: Keywords for `datamodule`.
    :param trainer_kwargs: Keywords for Lightning's `Trainer`. They override a script's own, but `callbacks` are added
        to its.
    :param seed: The seed of the model's random numbers and of the rows' order.
    :param strategy: `ddp` keeps the whole model on every device, and `fsdp` [splits it](large-models.md).
    :param monitor: The metric that picks the [best checkpoint](checkpoints.md#the-best-one). `None` takes that of your
        `ModelCheckpoint`, with its mode. Without either, the last checkpoint is returned.
    :param metric_mode: `min` if a lower value is better, `max` if a higher one is, or a dict by metric. `None` takes
        [what is known](promotion.md#which-way-is-better), or fails.
    :param checkpoint_every: How often to save, beside every epoch's end: a number of optimizer steps, or a `timedelta`.
    :param keep_checkpoints: How many of the latest checkpoints to keep, beside [those that are always
        kept](checkpoints.md#saving).
    :param checkpoint_format: `file` is one Lightning file. With [`sharded`](large-models.md#sharded-checkpoints), each
        worker writes and reads its own part.
    :param warm_start: A checkpoint or alias to take the weights from.
    :param allow_state_change: Let `warm_start` or `resume_from` name a model that was trained with another fitted state
        than the dataset's.
    :param resume_from: A checkpoint or alias to continue from, with its optimizers and step.
    :param resume_on_retry: After a retry or a Clear, [continue](checkpoints.md#resuming) from this task's latest
        checkpoint.
    :param max_failures: Restarts of lost workers within one job.
    :param skip_if_unchanged: [Do not train](promotion.md#skip-training-when-nothing-is-new) if a finished run had the
        same `dataset`, code and arguments.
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
