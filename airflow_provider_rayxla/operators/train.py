"""Training a LightningModule."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, Code
from airflow_provider_rayxla.planning import train
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.train import TrainResult


class RayXLATrainOperator(BaseDeviceOperator):
    """Trains a LightningModule, or runs a training script, on Ray Train workers. A retry resumes the run.

    Returns `checkpoint_uri`, `last_checkpoint_uri`, `metrics`, `epoch`, `step`, `resumed_from_step`, `run_uri`,
    `dataset_uri`, `artifacts_uri` and `job_id`.
    """

    template_fields: Sequence[str] = (
        *("model", "script", "model_kwargs", "object_args", "dataset", "global_batch_size", "shuffle"),
        *("collate", "collate_kwargs", "collate_workers", "sample_weight", "val_batch_size"),
        *("datamodule", "datamodule_kwargs", "trainer_kwargs", "seed", "strategy", "monitor", "metric_mode"),
        *("checkpoint_every", "keep_checkpoints", "warm_start", "allow_state_change", "resume_from", "resume_on_retry"),
        *("max_failures", "skip_if_unchanged", "checkpoint_format", "predictor"),
        *BaseDeviceOperator.template_fields,
    )
    planner = staticmethod(train.plan)
    result_type = TrainResult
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
