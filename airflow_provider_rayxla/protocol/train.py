"""The training job."""

from __future__ import annotations

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.shape import Shape


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model and its batches. Checkpoints record it, so that it outlives the DAG that wrote it."""

    model: str
    model_kwargs: Json = field(default_factory=dict)
    object_args: dict[str, Json] = field(default_factory=dict)
    collate: str | None = None
    collate_kwargs: Json = field(default_factory=dict)
    datamodule: str | None = None
    datamodule_kwargs: Json = field(default_factory=dict)


@dataclass(frozen=True)
class TrainSpec:
    """A training run, with every alias resolved to a URI."""

    run_uri: str
    shape: Shape
    model: ModelSpec
    seed: int
    dataset_uri: str | None = None
    global_batch_size: int | None = None
    shuffle: bool = True
    trainer_kwargs: Json = field(default_factory=dict)
    monitor: str | None = None
    metric_mode: str = "min"
    checkpoint_steps: int | None = None
    checkpoint_seconds: float | None = 600
    keep_checkpoints: int = 3
    warm_start: str | None = None
    resume_from: str | None = None
    max_failures: int = 3
    start_etag: str | None = None
    reuse_key: str | None = None

    @classmethod
    def from_json(cls, data: Json) -> TrainSpec:
        return cls(**{**data, "shape": Shape(**data["shape"]), "model": ModelSpec(**data["model"])})
