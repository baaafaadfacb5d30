"""The way from a raw row to a model's input, as it was in training. Checkpoints carry it."""

from dataclasses import dataclass, field

MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class RawColumn:
    """`type` is Arrow's name, and `encoded` its serialized form where the name does not give the type back.

    `exact`: the whole numbers must not become floats, or the times nanoseconds. `categories`: those of a dictionary,
    unless they are many.
    """

    name: str
    type: str
    encoded: str | None = None
    nulls: bool = False
    exact: bool = False
    categories: list[str] | None = None

    @property
    def is_text(self) -> bool:
        return self.type.removeprefix("dictionary<values=").startswith(("string", "large_string"))

    @property
    def null_form(self) -> str | None:
        """What the column becomes in pandas and NumPy, whose plain whole numbers and flags cannot hold a null."""
        if self.nulls and self.type.startswith(("int", "uint")):
            return "nullable" if self.exact else "float"
        return "object" if self.nulls and self.type == "bool" else None


def as_seen(columns: list[RawColumn]) -> list[tuple[str, str, list[str] | None, str | None]]:
    """All that a transform can tell two lists of columns apart by."""
    return [(column.name, column.type, column.categories, column.null_form) for column in columns]


@dataclass(frozen=True)
class Contract:
    """`raw` is what the transform got, in order. `prepared` is the serialized Arrow schema of what it gave, in which
    the `nullable` columns had nulls. One that is not `complete` was pieced together for a checkpoint of format 1.

    `withheld` are the prepared columns that cannot be made from `feature_columns` alone, such as the label. The model
    does not get them when it predicts. None: they are not known yet, as `feature_columns` were given at prediction.
    """

    raw: list[RawColumn] = field(default_factory=list)
    prepared: str | None = None
    nullable: list[str] = field(default_factory=list)
    complete: bool = False
    withheld: list[str] | None = field(default_factory=list)
