"""The training job."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape


@dataclass(frozen=True)
class TrainSpec:
    """A training run, with every alias resolved to a URI. A new field belongs in `store/keys.py` too."""

    kind: ClassVar[str] = "train"

    run_uri: str
    shape: Shape
    model: ModelSpec
    seed: int
    dataset_uri: str | None = None
    global_batch_size: int | None = None
    shuffle: bool = True
    trainer_kwargs: Json = field(default_factory=dict)
    monitor: str | None = None
    metric_mode: str | None = None
    checkpoint_steps: int | None = None
    checkpoint_seconds: float | None = 600
    keep_checkpoints: int = 3
    warm_start: str | None = None
    resume_from: str | None = None
    max_failures: int = 3
    start_etag: str | None = None
    reuse_key: str | None = None
    sample_weight: str | None = None
    val_batch_size: int | None = None
    collate_workers: int | None = None
    checkpoint_format: str = "file"
    # The dataset's state may extend `warm_start`'s. The job checks that, and only then lets tensors grow.
    grows: bool = False
    allow_state_change: bool = False
    # The dataset's recipe, cleaned for storing in checkpoints. In a dataset of format 1 it has checksums of secrets.
    recipe: Recipe | None = None
    # It follows from the dataset and the starting checkpoint, so it is no part of a key.
    training_rows_uri: str | None = None
    # A checksum of each variable of `runtime_env`.
    variables: dict[str, str] = field(default_factory=dict)
    # Whether Airflow mirrors the run to MLflow. It does not change the result, so it is no part of a key.
    is_tracked: bool = False


@dataclass(frozen=True)
class TrainResult:
    checkpoint_uri: str
    last_checkpoint_uri: str
    metrics: Metrics
    epoch: int
    step: int
    resumed_from_step: int | None
    run_uri: str
    dataset_uri: str | None
    artifacts_uri: str | None = None

    def __str__(self) -> str:
        metrics = ", ".join(f"{name} {number:.4g}" for name, number in self.metrics.items() if number is not None)
        return f"Trained. The checkpoint of step {self.step} has {metrics or 'no metrics'}: {self.checkpoint_uri}"
