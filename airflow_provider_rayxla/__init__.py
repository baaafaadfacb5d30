"""Retrain PyTorch Lightning models from Airflow, on Ray and XLA devices.

Names are exported lazily: this package is also imported on Ray clusters, where there is no Airflow, and by every
DAG file, where an import must be cheap.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

__all__ = [
    "CheckDataOperator",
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
    from airflow_provider_rayxla.operators.check_data import CheckDataOperator
    from airflow_provider_rayxla.operators.evaluate import RayXLAEvaluateOperator
    from airflow_provider_rayxla.operators.job import RayJobOperator
    from airflow_provider_rayxla.operators.predict import RayXLAPredictOperator
    from airflow_provider_rayxla.operators.preprocess import RayPreprocessOperator
    from airflow_provider_rayxla.operators.promote import PromoteCheckpointOperator, RollbackModelOperator
    from airflow_provider_rayxla.operators.prune import PruneStoreOperator
    from airflow_provider_rayxla.operators.ray_cluster import RayClusterCreateOperator, RayClusterDeleteOperator
    from airflow_provider_rayxla.operators.train import RayXLATrainOperator
    from airflow_provider_rayxla.sensors.job import RayJobSensor


def __getattr__(name: str) -> Any:  # noqa: C901 (one branch for each public name)
    """Import a public name when it is first used."""
    match name:
        case "model_asset":
            from airflow_provider_rayxla.assets import model_asset

            return model_asset
        case "RayHook":
            from airflow_provider_rayxla.hooks.ray import RayHook

            return RayHook
        case "open_checkpoint":
            from airflow_provider_rayxla.opening import open_checkpoint

            return open_checkpoint
        case "open_dataset":
            from airflow_provider_rayxla.opening import open_dataset

            return open_dataset
        case "CheckDataOperator":
            from airflow_provider_rayxla.operators.check_data import CheckDataOperator

            return CheckDataOperator
        case "RayXLAEvaluateOperator":
            from airflow_provider_rayxla.operators.evaluate import RayXLAEvaluateOperator

            return RayXLAEvaluateOperator
        case "RayJobOperator":
            from airflow_provider_rayxla.operators.job import RayJobOperator

            return RayJobOperator
        case "RayXLAPredictOperator":
            from airflow_provider_rayxla.operators.predict import RayXLAPredictOperator

            return RayXLAPredictOperator
        case "RayPreprocessOperator":
            from airflow_provider_rayxla.operators.preprocess import RayPreprocessOperator

            return RayPreprocessOperator
        case "PromoteCheckpointOperator":
            from airflow_provider_rayxla.operators.promote import PromoteCheckpointOperator

            return PromoteCheckpointOperator
        case "RollbackModelOperator":
            from airflow_provider_rayxla.operators.promote import RollbackModelOperator

            return RollbackModelOperator
        case "PruneStoreOperator":
            from airflow_provider_rayxla.operators.prune import PruneStoreOperator

            return PruneStoreOperator
        case "RayClusterCreateOperator":
            from airflow_provider_rayxla.operators.ray_cluster import RayClusterCreateOperator

            return RayClusterCreateOperator
        case "RayClusterDeleteOperator":
            from airflow_provider_rayxla.operators.ray_cluster import RayClusterDeleteOperator

            return RayClusterDeleteOperator
        case "RayXLATrainOperator":
            from airflow_provider_rayxla.operators.train import RayXLATrainOperator

            return RayXLATrainOperator
        case "RayJobSensor":
            from airflow_provider_rayxla.sensors.job import RayJobSensor

            return RayJobSensor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
