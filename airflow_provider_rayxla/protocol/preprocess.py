"""The preprocessing job."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.dataset import Request
from airflow_provider_rayxla.protocol.joins import JoinResult
from airflow_provider_rayxla.protocol.tables import SourceVersion


@dataclass(frozen=True)
class PreprocessSpec:
    """The arguments of a preprocessing job."""

    kind: ClassVar[str] = "preprocess"

    request: Request
    # Why the cache did not have the dataset.
    reason: str
    # The URI of the state of the last dataset that this task made.
    earlier_state: str | None


@dataclass(frozen=True)
class PreprocessResult:
    dataset_uri: str
    state_uri: str | None
    cache: str
    rows_by_split: dict[str, int]
    files_processed: int
    files_reused: int
    source_version: SourceVersion = None
    joins: list[JoinResult] = field(default_factory=list)

    def __str__(self) -> str:
        rows = ", ".join(f"{count:,} {split}" for split, count in self.rows_by_split.items())
        files = f"{self.files_processed} files processed, {self.files_reused} reused"
        version = "" if self.source_version is None else f" Table version: {self.source_version}."
        joins = "".join(f" {join}" for join in self.joins)
        return f"Cache {self.cache}: {files}.{version} Rows: {rows}.{joins} Dataset: {self.dataset_uri}"
