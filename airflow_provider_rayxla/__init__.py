"""Retrain PyTorch Lightning models from Airflow, on Ray and XLA devices.

Names are exported lazily: this package is also imported on Ray clusters, where there is no Airflow, and by every
DAG file, where an import must be cheap.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_EXPORTS = {
    "RayClusterCreateOperator": "operators.ray_cluster",
    "RayClusterDeleteOperator": "operators.ray_cluster",
    "RayHook": "hooks.ray",
    "RayJobOperator": "operators.job",
    "RayJobSensor": "sensors.job",
    "RayPreprocessOperator": "operators.preprocess",
    "RayXLATrainOperator": "operators.train",
    "PromoteCheckpointOperator": "operators.promote",
    "RollbackModelOperator": "operators.promote",
    "PruneStoreOperator": "operators.prune",
    "RayXLAEvaluateOperator": "operators.evaluate",
    "RayXLAPredictOperator": "operators.predict",
    "model_asset": "assets",
    "open_checkpoint": "opening",
    "open_dataset": "opening",
}
__all__ = [
    "PromoteCheckpointOperator",
    "PruneStoreOperator",
    "RayClusterCreateOperator",
    "RayClusterDeleteOperator",
    "RayHook",
    "RayJobOperator",
    "RayJobSensor",
    "RayPreprocessOperator",
    "RayXLAEvaluateOperator",
    "RayXLAPredictOperator",
    "RayXLATrainOperator",
    "RollbackModelOperator",
    "model_asset",
    "open_checkpoint",
    "open_dataset",
]

if TYPE_CHECKING:
    from airflow_provider_rayxla.assets import model_asset
    from airflow_provider_rayxla.hooks.ray import RayHook
    from airflow_provider_rayxla.opening import open_checkpoint, open_dataset
    from airflow_provider_rayxla.operators.evaluate import RayXLAEvaluateOperator
    from airflow_provider_rayxla.operators.job import RayJobOperator
    from airflow_provider_rayxla.operators.predict import RayXLAPredictOperator
    from airflow_provider_rayxla.operators.preprocess import RayPreprocessOperator
    from airflow_provider_rayxla.operators.promote import PromoteCheckpointOperator, RollbackModelOperator
    from airflow_provider_rayxla.operators.prune import PruneStoreOperator
    from airflow_provider_rayxla.operators.ray_cluster import RayClusterCreateOperator, RayClusterDeleteOperator
    from airflow_provider_rayxla.operators.train import RayXLATrainOperator
    from airflow_provider_rayxla.sensors.job import RayJobSensor


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
