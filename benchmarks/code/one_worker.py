"""The operator's training code in this process, as the only worker unless it is given a place."""

from types import SimpleNamespace

from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.protocol.train import TrainSpec


def training_of(root, model, progress, place=None, options=None, **trainer_kwargs):
    """`progress` is a dict that is kept up to date. `place` is a shape, a name for the group, and the rank."""
    shape, name, rank = place or (Shape("xla-cpu"), "", 0)
    workers = tuple(Worker(index, local_rank=index) for index in range(shape.num_workers))
    process.assign(shape.device, Group(workers, run_id=name), rank)
    process.start()
    # Imported late, because torch-xla reads the variables that were just set.
    from airflow_provider_rayxla.cluster.train.attempt import Attempt
    from airflow_provider_rayxla.cluster.train.payload import Payload
    from airflow_provider_rayxla.cluster.train.worker import train

    spec = TrainSpec(f"{root}/runs/r", shape, model, 0, trainer_kwargs=trainer_kwargs, **options or {})
    quiet = dict.fromkeys(("say", "tick", "fail", "preempted"), lambda *_: None)
    link = SimpleNamespace(rank=rank, update=progress.update, **quiet)
    attempt = Attempt(link, Payload(root, JobSpec("train", "job", {}, TaskRef("bench", "", "task")), spec, {}))
    return SimpleNamespace(store=attempt.store, train=lambda: train(attempt))
