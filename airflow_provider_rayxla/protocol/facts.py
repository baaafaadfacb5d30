"""What went into a task, as the UI compares it between runs."""

from dataclasses import dataclass

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.statistics import Statistics


@dataclass(frozen=True)
class Facts:
    """`arguments` are flat, short and without secrets. `code` has a checksum per file. `aliases` were followed."""

    arguments: Json
    code: dict[str, str]
    aliases: list[str]
    bundle_version: str | None


@dataclass(frozen=True)
class DataFacts:
    """The dataset that a task made or read. `source_version` is text, since a browser rounds a 64-bit id."""

    uri: str
    rows_by_split: dict[str, int]
    files: int
    source_version: str | None
    statistics: dict[str, Statistics] | None
