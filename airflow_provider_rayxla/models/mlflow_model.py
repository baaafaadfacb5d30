"""The module through which MLflow loads an exported folder."""

from pathlib import Path
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.models.export import checkpoint_in
from airflow_provider_rayxla.models.predictor import Predictor
from airflow_provider_rayxla.store.backends.storage import Storage


class _Model:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        return self.predictor.predict(rows)


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls a function of this name."""
    return _Model(Predictor(Checkpoint.open(Storage(), checkpoint_in(Path(path)))))
