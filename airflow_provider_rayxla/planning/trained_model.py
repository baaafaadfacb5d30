"""What evaluation and prediction share: the model's own code, and data prepared as it was in its training."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import ModelSpec
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import Cache
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.parts import Build
from airflow_provider_rayxla.store.datasets.recipes import WHOLE, Recipe, Request, describe_environment
from airflow_provider_rayxla.store.datasets.sources import SourceFile
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.store.node_cache import read_code
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode.loading import model_record


@dataclass(frozen=True)
class Rows:
    """A dataset that is ready, or the request from which the job makes one first."""

    dataset: Dataset | None = None
    request: Request | None = None

    def to_json(self) -> Json:
        return {"dataset_uri": self.dataset and self.dataset.uri, "request": self.request and asdict(self.request)}


class TrainedModel:
    def __init__(self, store: Store, checkpoint: Checkpoint, given: Environment) -> None:
        self.store, self.checkpoint, self.metadata = store, checkpoint, model_record(checkpoint)
        self.spec = ModelSpec(**{field.name: self.metadata[field.name] for field in fields(ModelSpec)})
        self.recipe = Recipe.from_json(self.metadata["recipe"]) if self.metadata["recipe"] else None
        code = self.metadata["code_uri"]
        self.environment = Environment(
            given.base,
            {**self.metadata["runtime_env"], **given.runtime_env},
            stored=Archive(read_code(store.storage, code)) if code else None,
        )

    def batch_size(self, given: Any, shape: Shape) -> int:
        workers = shape.num_workers
        size = arguments.optional_int("global_batch_size", given)
        if size is not None and size % workers:
            raise ConfigurationError(f"global_batch_size={size} does not divide evenly over {workers} workers.")
        return size or math.ceil((self.metadata["global_batch_size"] or 32) / workers) * workers

    def rows_of(self, dataset: Dataset, splits: Sequence[str], carried: Sequence[str] = ()) -> Rows:
        """The dataset itself if the model was trained on such rows, else its rows prepared the model's way."""
        theirs = Recipe.from_json(dataset.manifest["recipe"])
        if not carried and (self.recipe is None or self.recipe.preparation == theirs.preparation):
            return Rows(dataset)
        sources = {
            group: [SourceFile(**file) for file in files]
            for group, files in dataset.manifest["sources"].items()
            if group in (WHOLE, *splits)
        }
        return self.prepare(theirs, sources, carried)

    def prepare(
        self,
        reading: Recipe,
        sources: Mapping[str, list[SourceFile]],
        carried: Sequence[str],
        *,
        listed_now: bool = False,
    ) -> Rows:
        trained = (self.recipe or reading).preparation
        # The key says what really runs: today's environment, which must still hold the transform's variables.
        preparation = replace(trained, **describe_environment(self.environment.runtime_env))
        if missing := [name for name, value in trained.variables.items() if preparation.variables.get(name) != value]:
            raise ConfigurationError(
                f"The model's transform ran with {name_some(missing)} in runtime_env['env_vars'], whose values are not "
                "stored. Give this task the same values, so that the rows are prepared the same way."
            )
        recipe = Recipe(
            replace(reading.reading, reader_version=Recipe().reading.reader_version),
            reading.splitting,
            preparation,
            sorted(carried),
        )
        request, cache = Request(recipe, dict(sources)), Cache(self.store)
        if dataset := cache.lookup(request):
            return Rows(dataset)
        if not listed_now:
            builds = [item for items in cache.plan(request).values() for item in items if isinstance(item, Build)]
            self._check_unchanged([file for build in builds for file in build.to_process])
        return Rows(request=request)

    def _check_unchanged(self, files: list[SourceFile]) -> None:
        def fate(file: SourceFile) -> str | None:
            entry = self.store.storage.stat(file.uri)
            same = entry and entry.size == file.size and (file.uploaded or entry.etag == file.version)
            return None if same else f"{file.name} ({'changed' if entry else 'gone'})"

        if lost := list(filter(None, in_parallel(fate, files))):
            raise DataError(
                f"The dataset's rows must be prepared again with the model's own transform, but its sources are not "
                f"what they were: {name_some(lost)}. Run the preprocessing task again, and then this one."
            )

    def leak_warning(self, dataset: Dataset, split: str) -> str | None:
        """Why rows of this split may have been trained on, if they may."""
        theirs = Recipe.from_json(dataset.manifest["recipe"])
        if self.recipe is None or split == "train":
            return None
        if theirs.splitting != self.recipe.splitting:
            rules = (asdict(recipe.splitting) for recipe in (theirs, self.recipe))
            return "The dataset's split rules, {}, differ from the checkpoint's, {}".format(*rules)
        if theirs.splitting.splits or not self.store.storage.stat(self.metadata["dataset_uri"]):
            return None
        trained = Dataset.open(self.store.storage, self.metadata["dataset_uri"]).manifest["sources"].get("train", [])
        seen = {file["name"] for file in trained} & {file["name"] for file in dataset.manifest["sources"][split]}
        return f"The checkpoint's training split had {name_some(sorted(seen), 3)}" if seen else None
