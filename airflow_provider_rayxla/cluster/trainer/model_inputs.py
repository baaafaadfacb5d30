"""What the drivers of evaluation and prediction both do before a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.model import TrainedModelSpec
from airflow_provider_rayxla.store.backends.base import format_bytes
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode, archived_code

S = TypeVar("S", bound=TrainedModelSpec)
_MOST_BYTES_AT_ONCE = 4 << 30


@dataclass(frozen=True)
class Payload(Generic[S]):
    """What every worker gets. `spec.rows` is ready by now, and `objects` are references into the object store."""

    root: str
    job_id: str
    imports: list[str]
    spec: S
    metadata: CheckpointMetadata
    objects: dict[str, Any]

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(Storage(), self.spec.checkpoint_uri, self.metadata)

    @property
    def code(self) -> ArchivedCode | None:
        """None if the model's code is the job's own."""
        return archived_code(Storage(), self.spec.other_code_uri) if self.spec.other_code_uri else None

    def trainer_kwargs(self, *, xla: bool) -> Json:
        """Of the training's options, only the precision is used again, and only if this device supports it."""
        precision = str(self.metadata.trainer_kwargs.get("precision") or "32-true")
        usable = not xla or precision.startswith(("32", "bf16"))
        return {"precision": precision if usable else "32-true", "use_distributed_sampler": False}


def prepared_dataset(driver: Driver, spec: TrainedModelSpec, split: str | None = None) -> Dataset | None:
    """The rows for the model. Those of `split`, or else all, must match in the joins about as often as in training."""
    dataset = _dataset(driver, spec)
    if dataset and dataset.record.joins and not spec.allow_unmatched_rows:
        contract = Checkpoint.open(driver.store.storage, spec.checkpoint_uri).own_record().contract
        every = dataset.record.recipe.preparation.joins, contract.joins if contract else [], dataset.record.joins
        for join, trained, now in zip(*every, strict=False):
            trained.check(join, now.matches.get(split or "", now.total))
    return dataset


def _dataset(driver: Driver, spec: TrainedModelSpec) -> Dataset | None:
    """The dataset that the task named, or one made now with the checkpoint's own transform and state."""
    if spec.request:
        # Imported here, because they import pandas.
        from airflow_provider_rayxla.cluster.preprocess.job import Preprocessing
        from airflow_provider_rayxla.data.sources.recovery import recover

        request, storage = spec.request, driver.store.storage
        if (empty := request.recipe.contract) and not (empty.raw or empty.complete):
            contract, warning = recover(storage, Checkpoint.open(storage, spec.checkpoint_uri).own_record())
            contract = replace(contract, withheld=empty.withheld)
            say(f"WARNING: {warning}")
            request = replace(request, recipe=replace(request.recipe, contract=contract))
        return Preprocessing(driver, archived=True).dataset(request)[0]
    return Dataset.open(driver.store.storage, spec.rows) if spec.rows else None


def check_fits_at_once(dataset: Dataset, splits: Sequence[str], way_out: str) -> None:
    """A predictor class gets its rows as one DataFrame."""
    size = sum(shard.decoded_size for split in splits for shard in dataset.shards(split))
    if size > _MOST_BYTES_AT_ONCE:
        raise ConfigurationError(
            f"The rows take {format_bytes(size)}, and a predictor class gets at most "
            f"{format_bytes(_MOST_BYTES_AT_ONCE)} at once. {way_out}"
        )


def payload(driver: Driver, spec: S, dataset: Dataset | None) -> Payload[S]:
    spec = replace(spec, rows=dataset.uri if dataset else None, request=None)
    driver.update(checkpoint=spec.checkpoint_uri, dataset_uri=spec.rows, done=None, total=None)
    metadata = Checkpoint.open(driver.store.storage, spec.checkpoint_uri).own_record()
    objects, _ = object_store.load_arguments(driver, spec.model)
    return Payload(driver.store.root, driver.spec.job_id, driver.spec.imports, spec, metadata, objects)
