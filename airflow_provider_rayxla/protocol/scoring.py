"""How a model's metrics were measured. Promotion decides from this whether two scores can be compared."""

from dataclasses import dataclass, field

# For each metric, who says that "min" or "max" is better: {"val_auc": {"torchmetrics": "max"}}.
Directions = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Batches:
    """The batches of one pass over the rows, on all workers together.

    `size` is the rows of one worker's largest batch, and `sharing` says how several workers divided the rows. Where no
    dataset identifies the rows, `checksum` does: it covers the tensors of every batch.
    """

    rows: int
    count: int
    size: int
    workers: int = 1
    sharing: str | None = None
    checksum: str | None = None

    def __str__(self) -> str:
        shared = f" on {self.workers} workers ({self.sharing})" if self.workers > 1 else ""
        return f"{self.rows:,} rows in {self.count:,} batch(es) of {self.size:,}{shared}"


@dataclass(frozen=True)
class Scoring:
    """`batches` is None if no validation measured a checkpoint.

    The metrics in `batch_independent` are computed over all rows at once. Those in `of_training` were logged on the
    training rows.
    """

    batches: Batches | None = None
    directions: Directions = field(default_factory=dict)
    batch_independent: list[str] = field(default_factory=list)
    of_training: list[str] = field(default_factory=list)
