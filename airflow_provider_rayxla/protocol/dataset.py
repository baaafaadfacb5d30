"""What a dataset is made from, which is everything that can change a row, and the manifest of what was made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypedDict

from airflow_provider_rayxla.protocol import null_forms
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.contract import Contract, RawColumn
from airflow_provider_rayxla.protocol.periods import Period, TimeSplit
from airflow_provider_rayxla.protocol.statistics import Statistics
from airflow_provider_rayxla.protocol.tables import SourceVersion, Table, TableFile

# Raise it with every change that makes the same file give other rows or other splits. What the cache has from another
# version is then made again.
READER_VERSION = 2

# The packages that user code imported, by the names under which it did, each with its version.
Packages = dict[str, str]

# The key of rows that no hash assigns to a split: they go wherever their file is listed.
WHOLE = "*"

# The prefix of a column that is carried along for prediction's `keep_columns`, and that no model sees.
CARRIED = "rayxla.keep."


@dataclass(frozen=True)
class SourceFile:
    """`name` is where the user has the file, and `uri` where the cluster reads it: an upload, unless it is in a bucket.

    `version` is an object's ETag or generation, or the SHA-256 of anything else. `format` overrides the operator's.
    `place` stands for the name of a file on the Airflow worker, whose absolute path may change with every deploy.
    A `table`'s file in a bucket has no `version`, as it never changes. With a `period`, only those rows count.
    """

    name: str
    uri: str
    size: int
    version: str
    format: str | None = None
    place: str | None = None
    table: TableFile | None = None
    period: Period | None = None

    @property
    def whole_id(self) -> str:
        """The same for all periods of a file."""
        return digest([self.place or self.name, self.size, self.version, *(self.table.key if self.table else ())])

    @property
    def id(self) -> str:
        period = self.period
        return (
            digest([self.whole_id, period.column, period.start, period.end, period.nulls]) if period else self.whole_id
        )

    @property
    def id_by_name(self) -> str:
        return digest([self.name, self.size, self.version])

    @property
    def uploaded(self) -> bool:
        return self.uri != self.name

    @property
    def etag(self) -> str | None:
        """What the object at `uri` must have."""
        return None if self.uploaded else self.version or None


def count_files(files: Iterable[SourceFile]) -> int:
    return len({(file.name, file.whole_id) for file in files})


@dataclass(frozen=True)
class Reading:
    """`tables` are those that sources belong to. They count in each file's id, and not in the recipe's key."""

    format: str | None = None
    read_options: Json = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)

    @property
    def source_version(self) -> SourceVersion:
        versions = {table.name: table.version for table in self.tables}
        return versions if len(versions) > 1 else next(iter(versions.values()), None)


@dataclass(frozen=True)
class Splitting:
    """`by_content`: the hash leaves out where a file lies, which is its folders' columns or its absolute path.

    `by_time` only decides under which split a file is listed, and so is no part of a recipe's key.
    `mixed` has a dataset's mixed columns, when its files are split again for a model with other raw columns.
    """

    splits: dict[str, float] | None = None
    split_hash_by: list[str] = field(default_factory=list)
    by_content: bool = False
    by_time: TimeSplit | None = None
    mixed: list[str] = field(default_factory=list)

    def hashes(self, column: str) -> bool:
        return bool(self.splits) and column in (self.split_hash_by or [column])


@dataclass(frozen=True)
class Function:
    """A user's function with what it depends on. `code` has a checksum per file, archived at `code_uri`.

    `kwargs_order` stands for the order of the keys inside `kwargs`, which a function may go by and `digest` ignores.
    """

    reference: str
    kwargs: Json = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    code_uri: str | None = None
    kwargs_order: str = ""


@dataclass(frozen=True)
class Preparation:
    """What turns raw rows into a model's input. `variables` has a checksum of each value, since some are secret."""

    transform: Function | None = None
    batch_format: str = "pandas"
    state_uri: str | None = None
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    cache_version: str | None = None


@dataclass(frozen=True)
class Recipe:
    """With a model's `contract`, rows are prepared for that model: to evaluate it, or else for `predicting`.

    `feature_columns` are the raw columns that a prediction needs. Empty stands for all those of training.
    `null_values` and `lenient_arguments` come from the model: what stood for a null in its training beside the words
    of `reading`, and whether its transform's keywords are read as before release 0.3.

    A new field belongs in `store/keys.py` too, or the cache cannot see it change.
    """

    reading: Reading = Reading()
    splitting: Splitting = Splitting()
    preparation: Preparation = Preparation()
    carried: list[str] = field(default_factory=list)
    contract: Contract | None = None
    predicting: bool = False
    feature_columns: list[str] = field(default_factory=list)
    null_values: list[str] = field(default_factory=list)
    lenient_arguments: bool = False

    def for_prediction(self, feature_columns: list[str]) -> Recipe:
        """A model's recipe for rows to predict on. `feature_columns`, if there are any, replace the recorded ones."""
        features = sorted(feature_columns) or self.feature_columns
        contract = self.contract
        if contract and features != self.feature_columns:
            contract = replace(contract, withheld=None)
        return replace(self, contract=contract, predicting=True, feature_columns=features)

    def with_state(self, state_uri: str | None) -> Recipe:
        return replace(self, preparation=replace(self.preparation, state_uri=state_uri))


@dataclass(frozen=True)
class Request:
    """A recipe and its sources by split, or under `WHOLE` when a hash splits them or their times are not known yet.

    `fit` supplies the state. If it `extends`, it gets the `previous` one, or None. `fitted_on` has the raw columns that
    a state from elsewhere was fitted on. For a model's rows, `trained_on` is the dataset of its training, on whose
    source files a smaller set of columns can be checked.
    """

    recipe: Recipe
    sources: dict[str, list[SourceFile]]
    fit: Function | None = None
    refresh: bool = False
    fitted_on: list[RawColumn] = field(default_factory=list)
    extends: bool = False
    previous: str | None = None
    trained_on: str | None = None

    @property
    def lacks_times(self) -> bool:
        return self.recipe.splitting.by_time is not None and WHOLE in self.sources

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.sources.values() for file in files]

    @property
    def training_files(self) -> list[SourceFile]:
        return self.sources.get(WHOLE) or self.sources.get("train", [])

    def fitted(self, state_uri: str) -> Request:
        return replace(self, recipe=self.recipe.with_state(state_uri), fit=None)


@dataclass(frozen=True)
class Shard:
    """One Parquet file, named by its checksum. `size` is its bytes in the store, `decoded_size` in memory."""

    uri: str
    rows: int
    size: int
    decoded_size: int


class Column(TypedDict):
    """Its Arrow `type`, whether values of that type make a `tensor`, and the count of its `nulls`."""

    type: str
    tensor: bool
    nulls: int


@dataclass(frozen=True)
class Manifest:
    """`raw` has the columns that the transform got, and `schema` is the shards', serialized. Format 1 has neither.

    `extended`: `fit` made the state from an earlier one. `statistics` are over all splits, if every shard has them.
    `withheld` is as in the `Contract`.
    """

    recipe: Recipe
    state_uri: str | None
    sources: dict[str, list[SourceFile]]
    columns: dict[str, Column]
    splits: dict[str, list[Shard]]
    raw: list[RawColumn] | None = None
    schema: str | None = None
    extended: bool = False
    source_version: SourceVersion = None
    statistics: dict[str, Statistics] | None = None
    withheld: list[str] = field(default_factory=list)

    @property
    def nullable(self) -> list[str]:
        return [name for name, facts in self.columns.items() if facts["nulls"] and facts["tensor"]]

    @property
    def contract(self) -> Contract | None:
        if self.raw is None:
            return None
        return Contract(
            self.raw,
            self.schema,
            self.nullable,
            complete=True,
            null_forms=null_forms.choose(self.columns, self.statistics),
            withheld=self.withheld,
        )
