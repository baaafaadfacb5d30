"""How to build a model and its batches."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Request
from airflow_provider_rayxla.protocol.proof import Dependencies
from airflow_provider_rayxla.protocol.script_arguments import DATASET, named_in
from airflow_provider_rayxla.protocol.shape import Shape


class ObjectArgument(TypedDict):
    """A file or folder that is passed to the model through `object_args`."""

    uri: str
    size: int
    # Changes whenever the content does.
    version: str
    # Added by the job that reads it.
    sha256: NotRequired[str]
    # Added by training, for a file that its owner may overwrite: the store's own copy, which is named by its content.
    copy_uri: NotRequired[str]


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model. Checkpoints record it, so that a model can be loaded without the DAG that trained it."""

    model: str
    model_kwargs: Json = field(default_factory=dict)
    object_args: dict[str, ObjectArgument] = field(default_factory=dict)
    collate: str | None = None
    collate_kwargs: Json = field(default_factory=dict)
    datamodule: str | None = None
    datamodule_kwargs: Json = field(default_factory=dict)
    # A training script and its arguments. If it is set, the script builds the model and `model` is only the script's
    # name.
    script: list[str] | None = None
    # True for a checkpoint of a release before 0.3, whose keyword arguments are read by that release's rules.
    lenient_arguments: bool = False
    # The user's class that loads the trained model, and predicts and scores with it.
    predictor: str | None = None

    @property
    def reads_dataset(self) -> bool:
        """Whether the user's code reads the dataset's files itself, instead of getting batches from our data loader."""
        return bool(self.datamodule) or DATASET in named_in(self.script or [])


@dataclass(frozen=True)
class PredictorRecord:
    """What builds a checkpoint's predictor class: the code of the run's last attempt, and a copy of its artifacts."""

    reference: str
    code_uri: str | None
    files: ObjectArgument | None
    dependencies: Dependencies


@dataclass(frozen=True)
class TrainedModelSpec:
    """What the jobs that run a trained model, evaluation and prediction, have in common."""

    checkpoint_uri: str
    model: ModelSpec
    shape: Shape
    global_batch_size: int
    # The URI of a dataset that is already prepared for the model. If it is None, the job makes one from `request`.
    rows: str | None
    request: Request | None
    allow_changed_model: bool = field(default=False, kw_only=True)
    allow_unmatched_rows: bool = field(default=False, kw_only=True)
    predictor: PredictorRecord | None = field(default=None, kw_only=True)
    # The model's code, if that is not the job's own `working_dir`.
    other_code_uri: str | None = field(default=None, kw_only=True)
