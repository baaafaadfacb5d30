"""How a model's metrics were measured. Promotion decides from this whether two scores can be compared."""

from dataclasses import dataclass, field

# For each metric, the sources that say whether "min" or "max" is better, as in {"val_auc": {"torchmetrics": "max"}}.
Directions = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Batches:
    """The batches of one pass over the rows."""

    rows: int
    count: int
    # The number of rows in the largest batch.
    size: int
    # A checksum of the tensors of every batch. It identifies the rows when no dataset does.
    checksum: str | None = None

    def __str__(self) -> str:
        return f"{self.rows:,} rows in {self.count:,} batch(es) of {self.size:,}"


@dataclass(frozen=True)
class Scoring:
    """How a set of metrics was measured."""

    # None for a checkpoint that was not validated.
    batches: Batches | None = None
    directions: Directions = field(default_factory=dict)
    # The metrics that are computed over all rows at once, and so do not depend on the batches.
    batch_independent: list[str] = field(default_factory=list)
    # The metrics that were logged on the training rows.
    of_training: list[str] = field(default_factory=list)
