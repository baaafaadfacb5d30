"""The prediction job."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.joins import JoinResult
from airflow_provider_rayxla.protocol.model import TrainedModelSpec


@dataclass(frozen=True)
class PredictSpec(TrainedModelSpec):
    kind: ClassVar[str] = "predict"

    keep_columns: list[str]
    output: str
    single_file: bool = True
    # True if `output` is the user's fixed place, where an earlier run may have left its predictions.
    replaces: bool = False
    # As "delay@production:3", if the checkpoint was named by an alias.
    model_version: str | None = None
    # True if a predictor class gets all rows at once.
    all_at_once: bool = False

    @property
    def origin(self) -> dict[str, str]:
        """The metadata of each file of predictions."""
        version = {"rayxla.model_version": self.model_version} if self.model_version else {}
        return {"rayxla.checkpoint_uri": self.checkpoint_uri, **version}


@dataclass(frozen=True)
class PredictResult:
    predictions_uri: str
    rows: int
    checkpoint_uri: str
    model_version: str | None = None
    joins: list[JoinResult] = field(default_factory=list)
    statistics_uri: str | None = None

    def __str__(self) -> str:
        return f"Wrote {self.rows:,} predictions to {self.predictions_uri}"
