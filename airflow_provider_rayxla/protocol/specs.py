"""What a task tells its job. Specs cross as versioned JSON, so the two sides may run different Pythons."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

# How a job says why it ended when it cannot use the store. The values are those of sysexits.h and timeout(1).
EXIT_CONFIGURATION = 78
EXIT_DEADLINE = 124


def digest(value: object) -> str:
    """A name for a JSON value that depends on its content alone."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


def describe_resources(resources: Mapping[str, float]) -> str:
    """Ray resources for people, without the entries that Ray keeps for itself."""
    shown = {
        name: f"{amount / 1e9:.1f} GB" if name == "memory" else f"{amount:g}"
        for name, amount in sorted(resources.items())
        if amount and not name.startswith(("node:", "bundle_", "object_store")) and "_group_" not in name
    }
    return ", ".join(f"{amount} {name}" for name, amount in shown.items()) or "nothing"


@dataclass(frozen=True)
class Shape:
    """The workers that a job asks for. `devices_per_worker=None` leaves the number to the device."""

    device: str
    num_workers: int = 1
    devices_per_worker: int | None = None
    strategy: str = "ddp"
    resources_per_worker: dict[str, float] = field(default_factory=dict)
    scaling_kwargs: Json = field(default_factory=dict)


@dataclass(frozen=True)
class JobSpec:
    """One job. `params` is the JSON form of the spec that belongs to `kind`. Times are in seconds."""

    kind: str
    job_id: str
    params: Json
    task: Json = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    code_uri: str | None = None
    startup_timeout: float = 1800
    orphan_timeout: float = 3600
    stall_timeout: float | None = None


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
