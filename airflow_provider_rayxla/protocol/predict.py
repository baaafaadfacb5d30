"""The prediction job."""

from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_rayxla.protocol.model import TrainedModelSpec


@dataclass(frozen=True)
class PredictSpec(TrainedModelSpec):
    kind: ClassVar[str] = "predict"

    keep_columns: list[str]
    output: str
    single_file: bool = True


@dataclass(frozen=True)
class PredictResult:
    predictions_uri: str
    rows: int
    checkpoint_uri: str

    def __str__(self) -> str:
        return f"Wrote {self.rows:,} predictions to {self.predictions_uri}"
