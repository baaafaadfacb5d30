"""Retrain PyTorch Lightning models from Airflow, on Ray and XLA devices.

Names are exported lazily: this package is also imported on Ray clusters, where there is no Airflow, and by every
DAG file, where an import must be cheap.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
