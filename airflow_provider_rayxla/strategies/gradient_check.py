"""The verdict on the test gradient that every run sends before its first step."""

import math

from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.distributed.process import Place
from airflow_provider_rayxla.protocol.errors import ReplicaError


def check_sum(place: Place, averaged: list[float]) -> None:
    """Rank r sent r + 1, and `averaged` is what came back. All ranks raise if any of them got a wrong value."""
    expected = place.world_size * (place.world_size + 1) / 2
    worst = max((value * place.world_size for value in averaged), key=lambda total: not math.isclose(total, expected))
    sums = control.gather("checking the gradient path", worst)
    if not all(math.isclose(total, expected, rel_tol=1e-4) for total in sums):
        raise ReplicaError(
            f"Gradients do not meet {place.gradient_path.value}: a test gradient should sum to {expected:g}, but gave "
            f"{control.describe(sums)}. The workers would train unrelated models. Run `rayxla check` on this cluster."
        )
