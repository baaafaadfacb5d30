"""The two jobs behind `rayxla check`. The first ends with an error on one rank, and the second resumes its run."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.shape import Shape

STEPS = ("start", "store", "train", "save", "compare", "validate", "fail", "resume", "clean up")

ON_PURPOSE = "rayxla check raises this on one rank, on purpose"


@dataclass(frozen=True)
class CheckSpec:
    """`scratch` is the root of a store that the two jobs have to themselves, inside the one that is checked."""

    kind: ClassVar[str] = "check"

    shape: Shape
    scratch: str
    checkpoint_format: str = "file"
    resumes: bool = False

    @property
    def findings_uri(self) -> str:
        return f"{self.scratch}/findings.json"

    @property
    def raised_uri(self) -> str:
        """Written just before the error is raised."""
        return f"{self.scratch}/raised"

    @property
    def failing_rank(self) -> int:
        return self.shape.num_workers - 1


@dataclass(frozen=True)
class Node:
    """`store` says whether the node can use the store, once that has been tried."""

    id: str
    host: str
    versions: dict[str, str | None]
    resources: str = ""
    ranks: list[int] = field(default_factory=list)
    store: str | None = None


@dataclass
class Findings:
    """What the jobs have found so far. It is in the store, because a job that fails has no result.

    `nodes` are the latest workers', by id. `passed` has a sentence for each of the `STEPS` that did.
    """

    head: Node | None = None
    nodes: dict[str, Node] = field(default_factory=dict)
    passed: dict[str, str] = field(default_factory=dict)
