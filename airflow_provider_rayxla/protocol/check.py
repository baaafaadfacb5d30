"""The two jobs behind `rayxla check`. The first ends with an error on one rank, and the second resumes its run."""

from dataclasses import dataclass, field
from typing import ClassVar

from airflow_provider_rayxla.protocol.shape import Shape

STEPS = ("start", "store", "train", "save", "compare", "validate", "operations", "fail", "resume", "clean up")

ON_PURPOSE = "rayxla check raises this on one rank, on purpose"


@dataclass(frozen=True)
class CheckSpec:
    """The arguments of one of the two jobs."""

    kind: ClassVar[str] = "check"

    shape: Shape
    # The root of a temporary store for these two jobs alone. It lies inside the store that is being checked.
    scratch: str
    checkpoint_format: str = "file"
    # True for the second job.
    resumes: bool = False

    @property
    def findings_uri(self) -> str:
        return f"{self.scratch}/findings.json"

    @property
    def raised_uri(self) -> str:
        """A marker that is written just before the deliberate error is raised."""
        return f"{self.scratch}/raised"

    @property
    def failing_rank(self) -> int:
        return self.shape.num_workers - 1


@dataclass(frozen=True)
class Node:
    """What the check found out about one node of the cluster."""

    id: str
    host: str
    versions: dict[str, str | None]
    resources: str = ""
    ranks: list[int] = field(default_factory=list)
    # Says whether the node can use the store. It is None until that has been tried.
    store: str | None = None


@dataclass
class Findings:
    """What the jobs have found so far. It is kept in the store, because a job that fails returns no result."""

    head: Node | None = None
    # The nodes on which the latest workers ran, by node id.
    nodes: dict[str, Node] = field(default_factory=dict)
    # One sentence for each of the `STEPS` that passed.
    passed: dict[str, str] = field(default_factory=dict)
