"""What evaluation and prediction share: the model's own code, and data prepared as it was in its training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.planning.runtime_env import alike, as_trained, over_stored
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.dataset import WHOLE, Recipe, Request, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, name_some
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import Cache
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.parts import Build
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.store.node_cache import read_code


@dataclass(frozen=True)
class Rows:
    """A dataset that is ready, or the request from which the job makes one first."""

    dataset: Dataset | None = None
    request: Request | None = None

    @property
    def uri(self) -> str | None:
        return self.dataset.uri if self.dataset else None


class TrainedModel:
    def __init__(self, inputs: Inputs, checkpoint: Checkpoint) -> None:
        self.store, self.given, self.record = inputs.store, inputs.given, checkpoint.own_record()
        self.recipe, code = self.record.recipe, self.record.code_uri
        self.environment = replace(
            over_stored(inputs.environment, self.record.runtime_env),
            files={},
            stored=Archive(read_code(self.store.storage, code)) if code else None,
        )

    def batch_size(self, shape: Shape) -> int:
        workers, size = shape.num_workers, self.given.optional("global_batch_size", arguments.as_int)
        if size is not None and size % workers:
            raise ConfigurationError(f"global_batch_size={size} does not divide evenly over {workers} workers.")
        return size or math.ceil((self.record.global_batch_size or 32) / workers) * workers

    def rows_of(self, dataset: Dataset, splits: Sequence[str], carried: Sequence[str] = ()) -> Rows:
        """The dataset itself if the model was trained on such rows, else its rows prepared the model's way."""
        theirs = dataset.record.recipe
        if not carried and (self.recipe is None or alike(self.recipe.preparation, theirs.preparation)):
            return Rows(dataset)
        sources = {group: files for group, files in dataset.record.sources.items() if group in (WHOLE, *splits)}
        return self.prepare(theirs, sources, carried)

    def prepare(
        self,
        reading: Recipe,
        sources: Mapping[str, list[SourceFile]],
        carried: Sequence[str],
        *,
        listed_now: bool = False,
    ) -> Rows:
        recipe = Recipe(
            replace(reading.reading, reader_version=Recipe().reading.reader_version),
            reading.splitting,
            as_trained((self.recipe or reading).preparation, self.environment),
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
        theirs = dataset.record.recipe
        if self.recipe is None or split == "train":
            return None
        if theirs.splitting != self.recipe.splitting:
            rules = (to_json(recipe.splitting) for recipe in (theirs, self.recipe))
            return "The dataset's split rules, {}, differ from the checkpoint's, {}".format(*rules)
        if theirs.splitting.splits or not (uri := self.record.dataset_uri) or not self.store.storage.stat(uri):
            return None
        trained = Dataset.open(self.store.storage, uri).record.sources.get("train", [])
        seen = {file.name for file in trained} & {file.name for file in dataset.record.sources[split]}
        return f"The checkpoint's training split had {name_some(sorted(seen), 3)}" if seen else None
