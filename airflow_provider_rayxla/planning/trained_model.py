"""What evaluation and prediction share: the model's own code, and data prepared as it was in its training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.joins import list_table
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.planning.runtime_env import alike, as_trained, over_stored
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.contract import Contract, as_seen
from airflow_provider_rayxla.protocol.dataset import WHOLE, Listing, Recipe, Request, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.protocol.joins import Join, one_for_each
from airflow_provider_rayxla.protocol.model import ModelSpec, TrainedModelSpec
from airflow_provider_rayxla.protocol.secrets import texts_in
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import Cache
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.parts import upgrades
from airflow_provider_rayxla.store.datasets.raw_columns import mixed_in
from airflow_provider_rayxla.store.datasets.sources import storage_of
from airflow_provider_rayxla.store.node_cache import read_code

S = TypeVar("S", bound=TrainedModelSpec)


@dataclass(frozen=True)
class DatasetOrRequest:
    """A dataset that is ready, or the request from which the job makes one first."""

    dataset: Dataset | None = None
    request: Request | None = None

    @property
    def uri(self) -> str | None:
        return self.dataset.uri if self.dataset else None


class TrainedModel:
    """The checkpoint that a task evaluates or predicts with. `feature_columns` is the prediction's own argument."""

    def __init__(self, inputs: Inputs, checkpoint: Checkpoint, feature_columns: Sequence[str] = ()) -> None:
        self._inputs = inputs
        # The table of each join as it is now, once `list_joins` has run, and what must be uploaded to read them.
        self.joined: list[Listing] = []
        self.uploads: dict[str, bytes | Path] = {}
        self.may_not_match = inputs.given.read("allow_unmatched_rows", arguments.as_bool)
        self.feature_columns = list(feature_columns)
        self.store, self.given, self.record = inputs.store, inputs.given, checkpoint.own_record()
        self.log, self.recipe, self.predictor = inputs.log, self.record.recipe, predictors.find(checkpoint)
        self.may_have_changed = inputs.given.read("allow_changed_model", arguments.as_bool)
        self.uri = checkpoint.uri
        self.code_uri = code = self.predictor.code_uri if self.predictor else self.record.code_uri
        self.environment = replace(
            over_stored(inputs.environment, self.record.runtime_env),
            files={},
            stored=Archive(read_code(self.store.storage, code)) if code else None,
        )

    @property
    def model(self) -> ModelSpec:
        """With a predictor class, nothing else of the model is built."""
        return (
            ModelSpec(self.record.model, predictor=self.predictor.reference)
            if self.predictor
            else self.record.model_spec
        )

    @property
    def identity(self) -> Json:
        found = {
            "allow_changed_model": self.may_have_changed,
            "allow_unmatched_rows": self.may_not_match,
            "joined": [listing.version for listing in self.joined],
        }
        return {name: value for name, value in found.items() if value}

    def list_joins(self, dataset: Dataset | None, sources: Any = None) -> None:
        """Find the joined tables' files. A table is where `sources` says, or else where it is for the dataset's own
        join of the same kind, since its path may hold the day. Otherwise it is where it was in training.
        """
        joins = self.recipe.preparation.joins if self.recipe else []
        found = []
        for position, (join, source) in enumerate(zip(joins, one_for_each(joins, sources), strict=True)):
            if arguments.unset(source):
                join = (dataset and self._same_join(position, dataset)) or join
                source = join.source
            found.append(list_table(self._inputs, join, source, self.uploads))
        if self.recipe and found:
            preparation = replace(self.recipe.preparation, joins=[join for join, _ in found])
            self.recipe, self.joined = replace(self.recipe, preparation=preparation), [listing for _, listing in found]

    def _same_join(self, position: int, dataset: Dataset) -> Join | None:
        assert self.recipe and self.record.contract
        own, needed = self.recipe.preparation.joins[position], self.record.contract.raw
        for at, join in enumerate(dataset.record.recipe.preparation.joins):
            added = {column.name for column in dataset.record.raw or [] if column.join == at}
            nulls = [one.read_options.get("null_values") for one in (own, join)]
            if (
                join.rule == own.rule
                and nulls[0] == nulls[1]
                and added >= {c.name for c in needed if c.join == position}
            ):
                return join
        return None

    def for_job(self, spec: S) -> S:
        spec = replace(spec, allow_unmatched_rows=self.may_not_match)
        return replace(spec, allow_changed_model=self.may_have_changed, predictor=self.predictor)

    def shape_for_predictor(self, shape: Shape, *, alone: bool) -> Shape:
        """A predictor class is ordinary Python, which would leave an XLA device idle."""
        if get_device(shape.device).xla:
            self.log.info("[rayxla] The predictor class runs on the CPU, and not on %s.", shape.device)
            shape = get_device("cpu").complete(
                Shape("cpu", shape.num_workers, resources_per_worker=shape.resources_per_worker)
            )
        return replace(shape, num_workers=1) if alone else shape

    def batch_size(self, shape: Shape) -> int:
        workers, size = shape.num_workers, self.given.optional("global_batch_size", arguments.as_int)
        if size is not None and size % workers:
            raise ConfigurationError(f"global_batch_size={size} does not divide evenly over {workers} workers.")
        return size or math.ceil((self.record.global_batch_size or 32) / workers) * workers

    def uses_raw_columns(self, dataset: Dataset, columns: Sequence[str]) -> bool:
        """Whether the model gets the dataset's own rows, and those have `columns` with no transform involved."""
        has_transform = any(one and one.preparation.transform for one in (self.recipe, dataset.record.recipe))
        return not has_transform and set(columns) <= set(dataset.columns) and self.is_as_trained(dataset)

    def is_as_trained(self, dataset: Dataset) -> bool:
        """Whether the dataset was prepared exactly as the model's training rows were."""
        if self.recipe and [facts.version for facts in dataset.record.joins] != [one.version for one in self.joined]:
            return False
        if self.recipe is None or dataset.uri == self.record.dataset_uri:
            return True
        ours, theirs = self.record.contract, dataset.record.contract
        if not alike(self.recipe.preparation, dataset.record.recipe.preparation) or ours is None or theirs is None:
            return False
        # With other packages the rows may differ. Preparing them again replays the transform's proof.
        if ours.proof_uri and not self.may_have_changed and upgrades(ours.packages, theirs.packages):
            return False
        if self._lenient_arguments or self._more_null_values(dataset.record.recipe):
            return False
        return (as_seen(ours.raw), ours.prepared) == (as_seen(theirs.raw), theirs.prepared)

    @property
    def _lenient_arguments(self) -> bool:
        """Whether the model's release may have converted a text argument of the transform differently from this one."""
        transform = self.recipe.preparation.transform if self.recipe else None
        texts = (text for _, text in texts_in(list(transform.kwargs.values()), "")) if transform else ()
        return self.record.lenient_arguments and any(texts)

    def _more_null_values(self, theirs: Recipe) -> list[str]:
        """Return the `null_values` that the model was trained with and that the recipe `theirs` lacks."""
        ours, others = (
            set(recipe.reading.read_options.get("null_values", ())) for recipe in (self.recipe or theirs, theirs)
        )
        return sorted(ours - others)

    def rows_of(
        self,
        dataset: Dataset,
        splits: Sequence[str],
        carried: Sequence[str] = (),
        *,
        predicting: bool = False,
        history: Sequence[SourceFile] = (),
    ) -> DatasetOrRequest:
        """Return the dataset itself if it was prepared the model's way, and otherwise its sources prepared that way."""
        theirs = dataset.record.recipe
        # A null may be a label that is not known yet. The rows are then prepared again from `feature_columns` alone, so
        # that the model does not get it.
        features = predicting and (self.feature_columns or (self.recipe and self.recipe.feature_columns))
        unlabelled = features and any(column["nulls"] for column in dataset.columns.values())
        # A file that lacks a column may be trained on, but a prediction for its rows needs the check of the contract.
        incomplete = predicting and dataset.record.has_gaps
        if not (carried or unlabelled or incomplete or history) and self.is_as_trained(dataset):
            return DatasetOrRequest(dataset)
        sources = {group: files for group, files in dataset.record.sources.items() if group in (WHOLE, *splits)}
        mixed = mixed_in(dataset.record.raw or [], theirs.splitting)
        theirs = replace(theirs, splitting=replace(theirs.splitting, mixed=mixed))
        others = [file for group, files in dataset.record.sources.items() if group not in sources for file in files]
        rows = self.prepare(
            theirs, sources, carried, [*history, *dataset.record.history, *others], predicting=predicting
        )
        lost = self._lost(rows.request) if rows.request else []
        if not lost:
            return rows
        reason = f"its sources are not what they were: {name_some(lost)}"
        unrecorded = self.record.contract is None or dataset.record.contract is None
        if unrecorded and not carried and self.recipe and alike(self.recipe.preparation, theirs.preparation):
            self.log.warning(
                "[rayxla] The order and types of the dataset's raw columns cannot be checked, as %s.", reason
            )
            return DatasetOrRequest(dataset)
        raise DataError(
            f"The dataset's rows must be prepared again as the model's were, but {reason}. "
            "Run the preprocessing task again, and then this one."
        )

    def prepare(
        self,
        theirs: Recipe,
        sources: Mapping[str, list[SourceFile]],
        carried: Sequence[str],
        history: Sequence[SourceFile],
        *,
        predicting: bool,
    ) -> DatasetOrRequest:
        """Look up or request `sources`, read and split by the recipe `theirs` and transformed as in training."""
        if predicting and theirs.reading.format == "bytes":
            # The output may include each file's path, which must be its current one. Without `place`, the cache
            # identifies a file by its full path.
            sources = {group: [replace(file, place=None) for file in files] for group, files in sources.items()}
        contract = self.record.contract or Contract()
        recipe = Recipe(
            theirs.reading,
            theirs.splitting,
            as_trained((self.recipe or theirs).preparation, self.environment),
            sorted(carried),
            # The job fills in an empty contract, for a checkpoint that recorded none.
            (replace(contract, proof_uri=None) if self.may_have_changed else contract) if self.recipe else None,
            feature_columns=self.recipe.feature_columns if self.recipe else [],
            null_values=self._more_null_values(theirs),
            lenient_arguments=self._lenient_arguments,
        )
        # An evaluation's rows have met their dataset's own schema, which may be newer than the model's.
        if not predicting or self.given.read("skip_row_schema", arguments.as_bool):
            recipe = replace(recipe, preparation=replace(recipe.preparation, row_schema=None))
        if predicting:
            recipe = recipe.for_prediction(self.feature_columns)
        elif not recipe.feature_columns:
            # The dataset's say which columns an older model can be evaluated without.
            recipe = replace(recipe, feature_columns=theirs.feature_columns)
        request, cache = Request(recipe, dict(sources), trained_on=self.record.dataset_uri), Cache(self.store)
        if self.recipe is None and (recipe.preparation.joins or recipe.preparation.grouping):
            raise ConfigurationError(
                "The model was not trained on a dataset, so this one's joins or groups cannot be prepared again for "
                "it. Let the transform return the columns for keep_columns, slice_by or resample_by."
            )
        # A pattern for the history may also match the files to predict on.
        own = {file.id for file in request.files}
        earlier = list({file.id: file for file in history if file.id not in own}.values())
        request = replace(request, joined=self.joined, history=earlier if recipe.preparation.grouping else [])
        dataset = None if self.recipe and not self.record.contract else cache.lookup(request)
        if dataset is None and not (carried or predicting):
            # The model's own preprocessing task may have made these very rows.
            made = cache.lookup(replace(request, recipe=replace(recipe, contract=None)))
            dataset = made if made and self.is_as_trained(made) else None
        return DatasetOrRequest(dataset) if dataset else DatasetOrRequest(request=request)

    def _lost(self, request: Request) -> list[str]:
        """Name the files that the job would have to read, but that have changed or are gone."""

        def problem_with(file: SourceFile) -> str | None:
            entry = storage_of(self.store.storage, file).stat(file.uri)
            same = entry and entry.size == file.size and file.etag in (None, entry.etag)
            return None if same else f"{file.name} ({'changed' if entry else 'gone'})"

        held = {file.id for part in Cache(self.store).holdings(request).parts for file in part.files}
        return list(filter(None, in_parallel(problem_with, [file for file in request.files if file.id not in held])))
