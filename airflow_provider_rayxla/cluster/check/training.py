"""The dataset and the training runs of a check, as a DAG's tasks would describe them. Imports no torch."""

import time
from dataclasses import dataclass, replace

import numpy as np

from airflow_provider_rayxla.cluster.preprocess.shard_writer import write_shard
from airflow_provider_rayxla.cluster.train.payload import Payload
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.protocol.check import CheckSpec
from airflow_provider_rayxla.protocol.dataset import Recipe, Request
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.cache import Cache, RecipeCache
from airflow_provider_rayxla.store.root import Store

WIDTH = 256
BATCHES, EPOCHS = 5, 2
# In the middle of the second epoch, so that a resume must also find its place in the rows.
SAVED_STEP, FAILING_STEP = 7, 8
_ROWS_PER_DEVICE = 8
# The last validation batch, which does not divide over the devices.
_ODD_ROWS = 3


@dataclass(frozen=True)
class Trainings:
    """`whole` is an uninterrupted run. `broken` is the same run, but it fails in one job and resumes in the next."""

    check: CheckSpec
    whole: Payload
    broken: Payload


def _publish_dataset(store: Store, batch_size: int) -> str:
    generator, recipe, shards = np.random.default_rng(0), Recipe(), {}
    for split, count in (("train", BATCHES * batch_size), ("val", batch_size + _ODD_ROWS)):
        table = columns.from_batch({"x": generator.standard_normal((count, WIDTH), np.float32)})
        shards[split] = [write_shard(RecipeCache(store, recipe), table)]
    return Cache(store).publish(Request(recipe, {}), shards).uri


def prepare(storage: Storage, job: JobSpec, check: CheckSpec) -> Trainings:
    store, shape = Store(storage, check.scratch), check.shape
    batch_size = _ROWS_PER_DEVICE * shape.num_workers * (shape.devices_per_worker or 1)
    whole = TrainSpec(
        run_uri=store.uri("runs", "whole"),
        shape=shape,
        model=ModelSpec(f"{__package__}.model:Model"),
        seed=0,
        dataset_uri=_publish_dataset(store, batch_size),
        global_batch_size=batch_size,
        shuffle=False,
        trainer_kwargs={"max_epochs": EPOCHS, "enable_model_summary": False},
        checkpoint_steps=SAVED_STEP,
        checkpoint_seconds=None,
        checkpoint_format=check.checkpoint_format,
    )
    broken = replace(whole, run_uri=store.uri("runs", "broken"))
    if not check.resumes:
        arguments = {"rank": check.failing_rank, "run_uri": broken.run_uri, "raised_uri": check.raised_uri}
        fault = {"class_path": f"{__package__}.model.Fault", "init_args": arguments}
        broken = replace(broken, trainer_kwargs={**broken.trainer_kwargs, "callbacks": [fault]})

    def payload(name: str, spec: TrainSpec) -> Payload:
        # A node names a job's folders by its id.
        own = replace(job, job_id=f"{job.job_id}-{name}", params={})
        return Payload(root=store.root, job=own, spec=spec, objects={}, started_at=time.time())

    return Trainings(check, payload("whole", whole), payload("broken", broken))
