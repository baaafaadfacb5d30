"""What the drivers of evaluation and prediction both do before a model runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import ModelSpec
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.recipes import Request
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint


@dataclass(frozen=True)
class Payload:
    """What every worker gets. `objects` are references into the object store."""

    root: str
    job_id: str
    imports: list[str]
    checkpoint_uri: str
    metadata: Json
    model: ModelSpec
    objects: dict[str, Any]
    shape: Shape
    dataset_uri: str | None
    params: Json

    def trainer_kwargs(self, *, xla: bool) -> Json:
        """Only the precision carries over from training, where this device has it."""
        precision = str(self.metadata["trainer_kwargs"].get("precision") or "32-true")
        usable = not xla or precision.startswith(("32", "bf16"))
        return {"precision": precision if usable else "32-true", "use_distributed_sampler": False}


def prepared_dataset(driver: Driver) -> Dataset | None:
    """The dataset that the task named, or one made now with the checkpoint's own transform and state."""
    params = driver.spec.params
    if params["request"]:
        from airflow_provider_rayxla.cluster.preprocess.job import Preprocessing

        return Preprocessing(driver, archived=True).dataset(Request.from_json(params["request"]))[0]
    return Dataset.open(driver.store.storage, params["dataset_uri"]) if params["dataset_uri"] else None


def payload(driver: Driver, checkpoint_uri: str, dataset: Dataset | None) -> Payload:
    params = {key: value for key, value in driver.spec.params.items() if key != "request"}
    model = ModelSpec(**params["model"])
    driver.update(checkpoint=checkpoint_uri, dataset_uri=dataset and dataset.uri, done=None, total=None)
    return Payload(
        root=driver.store.root,
        job_id=driver.spec.job_id,
        imports=driver.spec.imports,
        checkpoint_uri=checkpoint_uri,
        metadata=Checkpoint.open(driver.store.storage, checkpoint_uri).metadata,
        model=model,
        objects=object_store.load_arguments(driver, model.object_args)[0],
        shape=Shape(**params["shape"]),
        dataset_uri=dataset.uri if dataset else None,
        params=params,
    )
