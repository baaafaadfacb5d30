"""The job behind `@task.ray`. Its result is a bare `JobResult`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from airflow_provider_rayxla.protocol.codec import Json


@dataclass(frozen=True)
class FunctionSpec:
    kind: ClassVar[str] = "function"

    name: str
    source: str
    args: list[Any]
    kwargs: Json
