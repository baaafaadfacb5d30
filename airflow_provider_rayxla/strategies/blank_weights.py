"""A `ModelBuilder` for code that must be importable without torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_provider_rayxla.strategies.deferred import ModelBuilder


def BlankWeights() -> "ModelBuilder":
    from airflow_provider_rayxla.strategies.deferred import ModelBuilder

    return ModelBuilder()
