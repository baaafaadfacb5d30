"""How to build a model and its batches."""

from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Request
from airflow_provider_rayxla.protocol.script_arguments import DATASET, named_in
from airflow_provider_rayxla.protocol.shape import Shape


class ObjectArgument(TypedDict):
    """A file or folder for the model. `version` changes with its content. The job that reads it adds `sha256`."""

    uri: str
    size: int
    version: str
    sha256: NotRequired[str]


@dataclass(frozen=True)
class ModelSpec:
    """Checkpoints record it, so that it outlives the DAG that wrote it."""

    model: str
    model_kwargs: Json = field(default_factory=dict)
    object_args: dict[str, ObjectArgument] = field(default_factory=dict)
    collate: str | None = None
    collate_kwargs: Json = field(default_factory=dict)
    datamodule: str | None = None
    datamodule_kwargs: Json = field(default_factory=dict)
    # A file and its arguments. It builds the model, and `model` is then only the file's name.
    script: list[str] | None = None
    # True for a checkpoint of a release before 0.3, whose keywords are read by the rules that it was trained under.
    lenient_arguments: bool = False

    @property
    def reads_dataset(self) -> bool:
        """Whether the user's code reads the dataset's files itself, where otherwise we feed it batches."""
        return bool(self.datamodule) or DATASET in named_in(self.script or [])


@dataclass(frozen=True)
class TrainedModelSpec:
    """A checkpoint to run. `rows` is the URI of a dataset that is ready; else the job makes one from `request`."""

    checkpoint_uri: str
    model: ModelSpec
    shape: Shape
    global_batch_size: int
    rows: str | None
    request: Request | None
