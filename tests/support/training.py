"""The training worker's own code on a group of plain processes: many runs for one start-up. See ranks.py."""

import logging
import sys
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.node_cache import unpacked_code
from airflow_provider_rayxla.store.root import Store


class RecordingLink(Link):
    """Stands where the link to the driver does."""

    def __init__(self, rank):
        self.rank, self.step, self.said, self.progress, self.last_report = rank, 0, [], {}, None

    def say(self, text):
        self.said.append(text)

    def update(self, **fields):
        self.progress.update(fields)

    def post(self, kind, fields):
        self.update(**fields)

    def tick(self):
        pass

    def preempted(self):
        return False

    def fail(self, error):
        pass


@contextmanager
def own_modules():
    """A real worker serves one job. These serve many, so what a script imported must not outlive it."""
    path, handlers = list(sys.path), list(logging.root.handlers)
    try:
        yield
    finally:
        sys.path[:], logging.root.handlers = path, handlers
        for name, module in list(sys.modules.items()):
            file = str(vars(module).get("__file__") if isinstance(module, ModuleType) else "")
            if "/workspaces/" in file or ("/code/" in file and "archived_code" not in name):
                del sys.modules[name]


def work(root, job_id, spec, code_uri, object_args=None):
    from unittest import mock

    from airflow_provider_rayxla.cluster.runtime import object_store
    from airflow_provider_rayxla.cluster.train.attempt import Attempt
    from airflow_provider_rayxla.cluster.train.payload import Payload
    from airflow_provider_rayxla.cluster.train.worker import train
    from airflow_provider_rayxla.distributed import process

    job = JobSpec("train", job_id, {}, TaskRef("d", "r", "t"), code_uri=code_uri)
    link = RecordingLink(process.current().rank)
    attempt = Attempt(link, Payload(root, job, spec, object_args or {}))
    with mock.patch.object(object_store, "get", lambda value: value), own_modules():
        if code_uri:
            # As Ray does with a job's working_dir.
            sys.path.insert(0, str(unpacked_code(Storage(), code_uri)))
        result = train(attempt)
    return {
        **(to_json(result) if result else {}),
        "said": "\n".join(link.said),
        "progress": to_json(Progress(**link.progress)),
    }


class Trainings:
    """Calls give rank 0's result, with what it `said` and its `progress`. The store is a directory."""

    def __init__(self, root, ranks, strategy="ddp", **defaults):
        self.store, self.ranks, self.strategy, self.defaults = Store(Storage(), str(root)), ranks, strategy, defaults

    def archive(self, folder):
        return self.store.put_bytes("code", Environment.of(folder.parent, folder.name, {}).archive.data, ".zip")

    def run(self, name):
        return Run(self.store, self.store.uri("runs", name))

    def __call__(self, model, run=None, code_uri=None, paths=None, **options):
        options = {**self.defaults, **options}
        of_model = {key: options.pop(key) for key in list(options) if key in ModelSpec.__dataclass_fields__}
        device, world, devices, _ = self.ranks.settings
        spec = TrainSpec(
            self.run(run or uuid.uuid4().hex).uri,
            Shape(device, world, devices, self.strategy),
            ModelSpec(model, **of_model),
            3,
        )
        return self.ranks.run(work, self.store.root, uuid.uuid4().hex, replace(spec, **options), code_uri, paths)[0]


def weights(result, key="last_checkpoint_uri"):
    return content(result, key)["state_dict"]


def content(result, key="last_checkpoint_uri"):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = open_checkpoint(result[key])
        has_plain_form = checkpoint.record.has_objects and not checkpoint.record.shards
        return torch.load(checkpoint.uri if has_plain_form else checkpoint.download(folder), weights_only=True)


def assert_identical(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)
