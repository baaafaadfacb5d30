"""What a model or a transform answered in training, so that it can prove later that it still does."""

from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.dataset import Packages


@dataclass(frozen=True)
class Answer:
    """One output. `values` are some of its entries, evenly spaced, as text."""

    shape: list[int]
    values: list[str]
    is_float: bool


@dataclass(frozen=True)
class Proof:
    """The outputs for a few inputs, by name."""

    answers: dict[str, Answer]
    # The outputs that differed between two calls with the same seed.
    unstable: list[str]
    # The relative error that counts as rounding.
    tolerance: float
    # What decides the numbers that a seed gives: the kind of processor, and the versions of torch and NumPy.
    generators: str


@dataclass(frozen=True)
class Dependencies:
    """What the user's code ran with. They explain a failed proof, and give an export its requirements."""

    # The modules that it imports.
    packages: Packages = field(default_factory=dict)
    # The version of each distribution that provides one of those, or that such a distribution requires.
    requirements: dict[str, str] = field(default_factory=dict)
    # A checksum of each environment variable.
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RowsProof:
    """The proof of a transform or of a predictor class. `rows` are its input, as an Arrow stream in base64."""

    rows: str
    proof: Proof
    dependencies: Dependencies
