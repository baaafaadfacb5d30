"""The inputs of a dataset, which are everything that can change a row, and the manifest of the finished dataset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import TypedDict

from airflow_provider_rayxla.protocol import null_forms
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.contract import Contract, RawColumn
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.joins import Join, JoinFacts, JoinResult
from airflow_provider_rayxla.protocol.periods import Period, TimeSplit
from airflow_provider_rayxla.protocol.statistics import Statistics
from airflow_provider_rayxla.protocol.tables import SourceVersion, Table, TableFile

# Increase this with every change that makes the same file give different rows or different splits. Whatever another
# version put in the cache is then computed again.
READER_VERSION = 2

# The version of each package that the user's code imported, by the name under which it was imported.
Packages = dict[str, str]

# Takes the place of a split's name for rows that are not split by hash. They belong to the split that lists their file.
WHOLE = "*"

# The prefix of a column that is passed through to the output for prediction's `keep_columns`. No model sees it.
CARRIED = "rayxla.keep."


@dataclass(frozen=True)
class SourceFile:
    """One input file of a dataset, at one version."""

    # The path or URI at which the user has the file.
    name: str
    # Where the cluster reads it. This is `name` for a file in a bucket, and otherwise a copy uploaded to the store.
    uri: str
    size: int
    # An object's ETag or generation, or the SHA-256 of any other file. It is empty for a table's data file in a bucket,
    # because such a file never changes.
    version: str
    # Overrides the operator's `format` for this file.
    format: str | None = None
    # Identifies a file on the Airflow worker instead of `name`, because its absolute path may change with every deploy.
    place: str | None = None
    # Set if the file belongs to a Delta or Iceberg table.
    table: TableFile | None = None
    # If set, only the file's rows in this period are read.
    period: Period | None = None

    @cached_property
    def whole_id(self) -> str:
        """Identifies the file and its version, regardless of `period`."""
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
        """The ETag that the object at `uri` must still have when it is read, or None if there is nothing to check."""
        return None if self.uploaded else self.version or None


def visible_period(entries: Sequence[SourceFile]) -> Period:
    """Which of a file's rows these entries for it read together. A boundary between two splits does not change that."""
    periods = [file.period or Period("", nulls=True) for file in entries]
    starts, ends = [period.start for period in periods], [period.end for period in periods]
    known_starts, known_ends = ([at for at in bounds if at is not None] for bounds in (starts, ends))
    start, end = None if None in starts else min(known_starts), None if None in ends else max(known_ends)
    return Period("", start, end, any(period.nulls for period in periods))


def count_files(files: Iterable[SourceFile]) -> int:
    return len({(file.name, file.whole_id) for file in files})


@dataclass(frozen=True)
class Reading:
    """How the source files are read."""

    format: str | None = None
    read_options: Json = field(default_factory=dict)
    # The tables that the files belong to. They affect the id of each file, but not the recipe's cache key.
    tables: list[Table] = field(default_factory=list)

    @property
    def source_version(self) -> SourceVersion:
        versions = {table.name: table.version for table in self.tables}
        return versions if len(versions) > 1 else next(iter(versions.values()), None)


@dataclass(frozen=True)
class Listing:
    """The files that a joined table has now."""

    reading: Reading
    files: list[SourceFile]

    @property
    def version(self) -> str:
        # An upload's URI holds its checksum, and stays the same when a DataFrame's copy is listed as a file.
        keys = [
            file.uri.split("/")[-2] if "/uploads/" in file.uri and not file.table else file.id for file in self.files
        ]
        return digest([self.reading.format, self.reading.read_options, keys])


@dataclass(frozen=True)
class Grouping:
    """Which rows the transform gets together."""

    group_by: list[str]
    order_by: list[str]
    # How far back a row's features reach in the first column of `order_by`, in microseconds. None means no limit.
    lookback: int | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.group_by, *self.order_by]


def check_history(grouping: Grouping | None, *, is_given: bool) -> None:
    """A prediction needs `history` exactly if the model's features look at earlier rows."""
    if is_given and grouping is None:
        raise ConfigurationError("history is given, but the model was trained without group_by and order_by.")
    if not is_given and grouping and grouping.order_by:
        lookback = str(timedelta(microseconds=grouping.lookback or 0)).removesuffix(", 0:00:00")
        reach = "all" if grouping.lookback is None else f"the last {lookback} of"
        whose = f" with the same {' and '.join(map(repr, grouping.group_by))}" if grouping.group_by else ""
        raise ConfigurationError(
            f"The model's features use each row's past, so a prediction needs history: {reach} the earlier raw rows"
            f"{whose}. If there are none, pass history=[]."
        )


@dataclass(frozen=True)
class Splitting:
    """How rows are assigned to splits."""

    # The share of the rows for each split, when they are split by hash.
    splits: dict[str, float] | None = None
    # The columns to hash. Empty means all of them.
    split_hash_by: list[str] = field(default_factory=list)
    # If true, the hash ignores a file's location, that is, the columns taken from its folders' names and its absolute
    # path.
    by_content: bool = False
    # A split by time only decides which split lists a file, so it is not part of the recipe's cache key.
    by_time: TimeSplit | None = None
    # The columns that were `RawColumn.mixed` in a dataset. It is set when that dataset's files are split again for a
    # model with different raw columns.
    mixed: list[str] = field(default_factory=list)

    def hashes(self, column: str) -> bool:
        """Whether the value of `column` affects a row's split."""
        return bool(self.splits) and column in (self.split_hash_by or [column])


@dataclass(frozen=True)
class Function:
    """A function of the user's, with everything that its result depends on."""

    # In the form `module:attribute`.
    reference: str
    kwargs: Json = field(default_factory=dict)
    # A checksum for each file of its code.
    code: dict[str, str] = field(default_factory=dict)
    # The archive of those files in the store.
    code_uri: str | None = None
    # Represents the order of the keys inside `kwargs`. A function's result may depend on that order, but `digest`
    # ignores it.
    kwargs_order: str = ""


@dataclass(frozen=True)
class Preparation:
    """What turns raw rows into a model's input."""

    transform: Function | None = None
    batch_format: str = "pandas"
    # The stored result of `fit`, which the transform gets as `state`.
    state_uri: str | None = None
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    # A checksum of each environment variable. The values are not stored, because some are secret.
    variables: dict[str, str] = field(default_factory=dict)
    cache_version: str | None = None
    joins: list[Join] = field(default_factory=list)
    grouping: Grouping | None = None
    # Its code is archived together with the transform's.
    row_schema: Function | None = None

    @property
    def code_uri(self) -> str | None:
        function = self.transform or self.row_schema
        return function.code_uri if function else None

    @property
    def key_columns(self) -> list[str]:
        """The columns by which rows are joined, grouped and ordered."""
        joined_by = [own for join in self.joins for own, _ in join.pairs]
        return list(dict.fromkeys([*joined_by, *(self.grouping.columns if self.grouping else ())]))


@dataclass(frozen=True)
class Recipe:
    """Everything except the source files that decides how rows are prepared.

    Add any new field to `store/keys.py` too. Otherwise the cache does not notice when it changes.
    """

    reading: Reading = Reading()
    splitting: Splitting = Splitting()
    preparation: Preparation = Preparation()
    # The raw columns that are passed through for prediction's `keep_columns`.
    carried: list[str] = field(default_factory=list)
    # Set when the rows are prepared for a trained model, which is then either evaluated or used to predict.
    contract: Contract | None = None
    # With a `contract`, true for prediction and false for evaluation.
    predicting: bool = False
    # The raw columns that a prediction needs. Empty means all the columns of training.
    feature_columns: list[str] = field(default_factory=list)
    # The strings that were read as null in the model's training, in addition to those that `reading` names.
    null_values: list[str] = field(default_factory=list)
    # True for a model of a release before 0.3, whose transform's keyword arguments are read by that release's rules.
    lenient_arguments: bool = False
    allow_batch_dependence: bool = False

    def for_prediction(self, feature_columns: list[str]) -> Recipe:
        """A model's recipe for rows to predict on. `feature_columns`, if there are any, replace the recorded ones."""
        features = sorted(feature_columns) or self.feature_columns
        contract = self.contract
        if contract and features != self.feature_columns:
            contract = replace(contract, withheld=None, lagged=[])
        return replace(self, contract=contract, predicting=True, feature_columns=features)

    def with_state(self, state_uri: str | None) -> Recipe:
        return replace(self, preparation=replace(self.preparation, state_uri=state_uri))


@dataclass(frozen=True)
class Request:
    """A request for a dataset: a recipe, and the source files to apply it to."""

    recipe: Recipe
    # The files by split. They are all under `WHOLE` if the rows are split by hash, or if they are split by time and the
    # files' time ranges are not known yet.
    sources: dict[str, list[SourceFile]]
    # The function that computes the state from the training rows.
    fit: Function | None = None
    # If true, the dataset is computed again even if the cache has it.
    refresh: bool = False
    # For a state that comes from another task, the raw columns that it was fitted on.
    fitted_on: list[RawColumn] = field(default_factory=list)
    # Whether `fit` updates an earlier state. It is then passed the state at `previous`, or None if there is none yet.
    extends: bool = False
    previous: str | None = None
    # When rows are prepared for a trained model, the dataset that it was trained on. That dataset's source files are
    # used to check that a smaller set of columns is enough.
    trained_on: str | None = None
    # The table of each join.
    joined: list[Listing] = field(default_factory=list)
    # Files whose rows the transform gets with those of their group, but which are not part of the dataset.
    history: list[SourceFile] = field(default_factory=list)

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
    """One Parquet file of prepared rows. Its name is its checksum."""

    uri: str
    rows: int
    # Bytes in the store.
    size: int
    # Bytes in memory.
    decoded_size: int


class Column(TypedDict):
    """One column of prepared rows."""

    # The name of its Arrow type.
    type: str
    # Whether values of that type can be converted to a tensor.
    tensor: bool
    # The number of nulls.
    nulls: int


@dataclass(frozen=True)
class Manifest:
    """The description of a finished dataset: what it was made from, and the shards of each split."""

    recipe: Recipe
    state_uri: str | None
    sources: dict[str, list[SourceFile]]
    columns: dict[str, Column]
    splits: dict[str, list[Shard]]
    # The columns that the transform received. None in format 1.
    raw: list[RawColumn] | None = None
    # The serialized Arrow schema of the shards. None in format 1.
    schema: str | None = None
    # Whether `fit` computed the state by updating an earlier one.
    extended: bool = False
    source_version: SourceVersion = None
    # By column, over all splits. None unless every shard has statistics.
    statistics: dict[str, Statistics] | None = None
    # See `Contract.withheld`.
    withheld: list[str] = field(default_factory=list)
    # The `layout_of` each file's own columns, by its id, where that differs from the layout of `raw`.
    layouts: dict[str, str] = field(default_factory=dict)
    # Whether some file lacks a column of `raw`.
    has_gaps: bool = False
    # See `Contract.proof_uri`.
    proof_uri: str | None = None
    packages: Packages = field(default_factory=dict)
    # See `Contract.lagged` and `Request.history`.
    lagged: list[str] = field(default_factory=list)
    history: list[SourceFile] = field(default_factory=list)
    joins: list[JoinFacts] = field(default_factory=list)
    # The index of the source files' profiles, and their columns in brief. None before release 0.3.
    profiles_uri: str | None = None
    raw_statistics: dict[str, Statistics] | None = None

    @property
    def join_results(self) -> list[JoinResult]:
        return list(map(JoinResult.of, self.recipe.preparation.joins, self.joins))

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
            proof_uri=self.proof_uri,
            packages=self.packages,
            lagged=self.lagged,
            joins=self.joins,
            profiles_uri=self.profiles_uri,
        )
