"""The metadata beside a checkpoint."""

from dataclasses import dataclass, field, fields

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import Contract
from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.proof import Dependencies
from airflow_provider_rayxla.protocol.scoring import Scoring
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.tables import SourceVersion
from airflow_provider_rayxla.protocol.task import TaskRef

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Saved:
    """An entry in a run's list of checkpoints. `score` is the monitored metric, if it was measured on these weights."""

    uri: str
    step: int
    epoch: int
    score: float | None
    epoch_end: bool
    resumable: bool = True


@dataclass(frozen=True)
class Mixing:
    """How a run's feed shuffles: `window_rows` rows at a time on each worker, or the whole split if that is None."""

    window_rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointMetadata(ModelSpec):
    # The same for all checkpoints of an attempt.
    run_uri: str
    dataset_uri: str | None
    global_batch_size: int | None
    seed: int
    trainer_kwargs: Json
    monitor: str | None
    metric_mode: str | None
    warm_start: str | None
    resume_from: str | None
    job_id: str
    code_uri: str | None
    imports: list[str]
    runtime_env: Json
    state_uri: str | None
    recipe: Recipe | None
    workers: Shape
    versions: dict[str, str | None]
    airflow: TaskRef
    contract: Contract | None = None
    # Releases before 0.3 did not write it. Later ones always do, from the ModelSpec.
    lenient_arguments: bool = True
    source_version: SourceVersion = None
    sample_weight: str | None = None
    # None without the feed, and for a run that began under format 1.
    mixing: Mixing | None = None
    # The document that says which rows the model and its ancestors were trained on. None before release 0.3.
    training_rows_uri: str | None = None
    # None before release 0.3.
    dependencies: Dependencies | None = None
    # The rest describes this one checkpoint. `finished` says that early stopping ended the run here, and `ledger` lists
    # the checkpoints that the run had kept by then.
    metrics: Metrics = field(default_factory=dict)
    scoring: Scoring | None = None
    step: int = 0
    epoch: int = 0
    epoch_end: bool = False
    resumable: bool = True
    finished: bool = False
    created_at: float = 0
    ledger: list[Saved] = field(default_factory=list)
    size: int = 0
    sha256: str = ""
    # For a sharded checkpoint, each shard's checksum by its name. `size` includes the shards.
    shards: dict[str, str] = field(default_factory=dict)
    # Whether the file has plain forms in place of objects or arrays, which a download puts back.
    has_objects: bool = False
    has_proof: bool = False

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(**{field.name: getattr(self, field.name) for field in fields(ModelSpec)})
