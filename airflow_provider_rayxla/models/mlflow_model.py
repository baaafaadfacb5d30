"""The module through which MLflow loads an exported folder."""

from pathlib import Path
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.models.export import checkpoint_in
from airflow_provider_rayxla.models.mlflow_files import IS_HISTORY
from airflow_provider_rayxla.models.predictor import Predictor
from airflow_provider_rayxla.protocol.errors import DataError
from airflow_provider_rayxla.store.backends.storage import Storage


class _Model:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> Any:
        if IS_HISTORY not in getattr(rows, "columns", ()):
            return self.predictor.predict(rows)
        marks, rows = rows[IS_HISTORY], rows.drop(columns=IS_HISTORY)
        if not marks.isin([True, False]).all():
            raise DataError(f"The column {IS_HISTORY!r} must be true or false in every row.")
        return self.predictor.predict(rows[~marks.astype(bool)], history=rows[marks.astype(bool)])


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls a function of this name."""
    return _Model(Predictor(Checkpoint.open(Storage(), checkpoint_in(Path(path)))))
