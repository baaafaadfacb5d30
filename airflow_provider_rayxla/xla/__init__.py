"""Lightning on XLA devices under Ray Train. Usable without Airflow.

Names are exported lazily, so that a driver which only needs `XLAConfig` does not import torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

_EXPORTS = {"RayDDPXLAStrategy": "strategies", "RayFSDPXLAStrategy": "strategies", "XLAConfig": "config"}
__all__ = ["RayDDPXLAStrategy", "RayFSDPXLAStrategy", "XLAConfig"]

if TYPE_CHECKING:
    from airflow_provider_rayxla.xla.config import XLAConfig
    from airflow_provider_rayxla.xla.strategies import RayDDPXLAStrategy, RayFSDPXLAStrategy


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
