"""Lightning on XLA devices under Ray Train. Usable without Airflow.

Names are exported lazily, so that a driver which only needs `XLAConfig` does not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

__all__ = ["RayDDPXLAStrategy", "RayFSDPXLAStrategy", "XLAConfig"]

if TYPE_CHECKING:
    from airflow_provider_rayxla.strategies.xla.config import XLAConfig
    from airflow_provider_rayxla.strategies.xla.strategies import RayDDPXLAStrategy, RayFSDPXLAStrategy


def __getattr__(name: str) -> Any:
    if name == "XLAConfig":
        from airflow_provider_rayxla.strategies.xla.config import XLAConfig

        return XLAConfig
    if name in __all__:
        from airflow_provider_rayxla.strategies.xla import strategies

        return getattr(strategies, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
