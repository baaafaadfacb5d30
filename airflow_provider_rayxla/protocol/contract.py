"""The way from a raw row to a model's input, as it was in training. Checkpoints carry it."""

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.null_forms import ROUNDED

MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class RawColumn:
    """`type` is Arrow's name, and `encoded` its serialized form where the name does not give the type back.

    `exact`: the whole numbers must not become floats, or the times nanoseconds. `categories`: those of a dictionary,
    unless they are many. `mixed`: its files have types that hash differently, so splits hash it by value.
    """

    name: str
    type: str
    encoded: str | None = None
    nulls: bool = False
    exact: bool = False
    categories: list[str] | None = None
    mixed: bool = False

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
    null_forms: dict[str, str] | None = None
    withheld: list[str] | None = field(default_factory=list)

    @property
    def forms(self) -> dict[str, str]:
        """How `collate` got each column with nulls in training. Releases before 0.3 recorded only their names."""
        return dict.fromkeys(self.nullable, ROUNDED) if self.null_forms is None else self.null_forms
