"""The job behind `rayxla check`."""

from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_rayxla.protocol.shape import Shape


@dataclass(frozen=True)
class CheckSpec:
    kind: ClassVar[str] = "check"

    shape: Shape


@dataclass(frozen=True)
class CheckResult:
    """`difference` is the largest between a weight that the workers trained and a single process's."""

    steps: int
    difference: float
    gradient_path: str
