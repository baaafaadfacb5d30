"""The evaluation job."""

from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.model import TrainedModelSpec
from airflow_provider_rayxla.protocol.scoring import Scoring


@dataclass(frozen=True)
class EvaluateResult:
    """`dataset_uri` is the one that was asked for, not a copy prepared for this model: promotion compares by it.

    Without a dataset, `datamodule` names the data. `warning` says why the model was trained on some of the rows.
    """

    checkpoint_uri: str | None
    dataset_uri: str | None
    split: str
    datamodule: str | None = None
    metrics: Metrics | None = None
    rows: int = 0
    warning: str | None = None
    scoring: Scoring | None = None

    def __str__(self) -> str:
        found = f"Over {self.rows:,} rows of {self.split!r}: {self.metrics}"
        return "Nothing was evaluated." if self.metrics is None else found


@dataclass(frozen=True)
class EvaluateSpec(TrainedModelSpec):
    """`asked` is the result, but for what the job measures. `resizes`: a user's loader gets the batch size too."""

    kind: ClassVar[str] = "evaluate"

    asked: EvaluateResult
    datamodule_code_uri: str | None
    resizes: bool = False
