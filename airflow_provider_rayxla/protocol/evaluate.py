"""The evaluation job."""

from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.model import TrainedModelSpec
from airflow_provider_rayxla.protocol.scoring import Scoring


@dataclass(frozen=True)
class EvaluateResult:
    """What an evaluation task returns."""

    checkpoint_uri: str | None
    # The dataset that the task was given, even if a copy was prepared for this model. Promotion uses it to check that
    # two models were scored on the same data.
    dataset_uri: str | None
    split: str
    # Identifies the data when there is no dataset.
    datamodule: str | None = None
    metrics: Metrics | None = None
    rows: int = 0
    # If the model was trained on some of the evaluated rows, this explains why.
    warning: str | None = None
    scoring: Scoring | None = None

    def __str__(self) -> str:
        found = f"Over {self.rows:,} rows of {self.split!r}: {self.metrics}"
        return "Nothing was evaluated." if self.metrics is None else found


@dataclass(frozen=True)
class EvaluateSpec(TrainedModelSpec):
    """The arguments of an evaluation job."""

    kind: ClassVar[str] = "evaluate"

    # The result as far as it is known before the job runs. The job adds what it measures.
    asked: EvaluateResult
    # The archived code of a DataModule that this task was given.
    datamodule_code_uri: str | None
    # True if the user gave `global_batch_size`. It then also replaces the batch size of the user's own DataLoader.
    resizes: bool = False
