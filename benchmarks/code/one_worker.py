"""The operator's training code in this process, as the only worker."""

from types import SimpleNamespace

from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.xla import process


def training_of(root, model, progress, **trainer_kwargs):
    """`progress` is a dict that is kept up to date."""
    process.assign("xla-cpu", Group((Worker(0),)), 0)
    process.start()
    # Imported late, because torch-xla reads the variables that were just set.
    from airflow_provider_rayxla.cluster.train.attempt import Attempt
    from airflow_provider_rayxla.cluster.train.job import Payload
    from airflow_provider_rayxla.cluster.train.worker import train

    spec = TrainSpec(f"{root}/runs/r", Shape("xla-cpu"), model, 0, trainer_kwargs=trainer_kwargs)
    quiet = dict.fromkeys(("say", "tick", "fail", "preempted"), lambda *_: None)
    link = SimpleNamespace(rank=0, update=progress.update, **quiet)
    attempt = Attempt(link, Payload(root, JobSpec("train", "job", {}, TaskRef("bench", "", "task")), spec, {}))
    return SimpleNamespace(store=attempt.store, train=lambda: train(attempt))
