"""The columns that a transform received and returned in training. A checkpoint records them to check later rows."""

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.joins import JoinFacts
from airflow_provider_rayxla.protocol.null_forms import ROUNDED

MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class RawColumn:
    """One column of the rows that a transform receives."""

    name: str
    # The name of its Arrow type.
    type: str
    # The serialized Arrow type, for types that cannot be rebuilt from their name.
    encoded: str | None = None
    # Whether it has any nulls.
    nulls: bool = False
    # Whether its values would be damaged by the usual conversion: of integers to floats, or of times to nanoseconds.
    exact: bool = False
    # The categories of a dictionary column, unless there are more than `MOST_CATEGORIES`.
    categories: list[str] | None = None
    # Whether the source files give it types that hash differently. A split by hash then hashes it by value.
    mixed: bool = False
    # Whether being `mixed` can change a value's hash. Text beside short integers hashes alike either way.
    moves_rows: bool = False
    # For a column of a joined table, that join's position in `joins`.
    join: int | None = None

    @property
    def is_text(self) -> bool:
        return self.type.removeprefix("dictionary<values=").startswith(("string", "large_string"))

    @property
    def null_form(self) -> str | None:
        """What the column becomes in pandas and NumPy, whose plain integers and booleans cannot hold a null."""
        if self.nulls and self.type.startswith(("int", "uint")):
            return "nullable" if self.exact else "float"
        return "object" if self.nulls and self.type == "bool" else None


def of_source(columns: list[RawColumn]) -> list[RawColumn]:
    """The columns that no join has added."""
    return [column for column in columns if column.join is None]


def layout_of(columns: list[RawColumn]) -> str:
    """A short checksum of the columns' names, and of which are text."""
    return digest(sorted([column.name, column.is_text] for column in of_source(columns)))[:14]


def as_seen(columns: list[RawColumn]) -> list[tuple[str, str, list[str] | None, str | None]]:
    """The properties of the columns that a transform can observe. If these are equal, it cannot see a difference."""
    return [(column.name, column.type, column.categories, column.null_form) for column in columns]


@dataclass(frozen=True)
class Contract:
    """The columns that a model's transform received and returned in training."""

    # The columns that the transform received, in order.
    raw: list[RawColumn] = field(default_factory=list)
    # The serialized Arrow schema of what the transform returned.
    prepared: str | None = None
    # The prepared columns that had nulls.
    nullable: list[str] = field(default_factory=list)
    # False if the contract was reconstructed for a checkpoint of format 1, which recorded none.
    complete: bool = False
    # The form in which `collate` received each column with nulls, as `null_forms.py` defines. Read it through `forms`.
    null_forms: dict[str, str] | None = None
    # The prepared columns that cannot be computed from `feature_columns` alone, such as the label. The model does not
    # get them when it predicts. None means that they are not known yet, because `feature_columns` was given at
    # prediction.
    withheld: list[str] | None = field(default_factory=list)
    # The `RowsProof` of the transform, and the versions of the packages that it ran with.
    proof_uri: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    # The raw columns outside `feature_columns` that the transform reads in a group's earlier rows, such as the label.
    lagged: list[str] = field(default_factory=list)
    joins: list[JoinFacts] = field(default_factory=list)
    # The index of the training files' profiles, with which later data is compared.
    profiles_uri: str | None = None

    @property
    def forms(self) -> dict[str, str]:
        """How `collate` got each column with nulls in training. Releases before 0.3 recorded only their names."""
        return dict.fromkeys(self.nullable, ROUNDED) if self.null_forms is None else self.null_forms
