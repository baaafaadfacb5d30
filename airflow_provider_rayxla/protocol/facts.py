"""What went into a task, as the UI compares it between runs."""

from dataclasses import dataclass

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.statistics import Statistics


@dataclass(frozen=True)
class Facts:
    """The inputs of one task."""

    # Flattened and shortened, and without secrets.
    arguments: Json
    # A checksum for each file.
    code: dict[str, str]
    # The aliases that the task resolved to checkpoints.
    aliases: list[str]
    bundle_version: str | None


@dataclass(frozen=True)
class DataFacts:
    """The dataset that a task made or read."""

    uri: str
    rows_by_split: dict[str, int]
    files: int
    # Text, because a browser would round a 64-bit snapshot id.
    source_version: str | None
    statistics: dict[str, Statistics] | None
    # The raw columns in brief, their types, and a checksum of the fitted state.
    raw_statistics: dict[str, Statistics] | None = None
    raw_types: dict[str, str] | None = None
    state: str | None = None
