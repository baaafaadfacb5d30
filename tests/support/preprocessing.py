"""The preprocessing operator and its job in one process, for the many rules that need neither a scheduler nor Ray.

Only the spreading of work is replaced. tests/operators/test_preprocess.py runs the same code on the real services.
"""

import importlib
import sys
from contextlib import ExitStack, chdir, contextmanager
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa

from airflow_provider_rayxla import RayPreprocessOperator
from airflow_provider_rayxla.cluster.preprocess import fitting, job
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.node_cache import unpacked_code
from tests.support.planning import files_of, logged, plan_of, recording


class _Rows:
    """As much of a Ray Dataset as the tests' fit functions use."""

    def __init__(self, tables):
        self.tables = tables

    def to_pandas(self):
        return pa.concat_tables(self.tables, promote_options="permissive").to_pandas()


@contextmanager
def job_code(store, code_uri):
    """Only the archived files are importable, and nothing of them stays imported."""
    before = set(sys.modules)
    with ExitStack() as stack:
        if code_uri:
            folder = unpacked_code(store.storage, code_uri)
            stack.enter_context(chdir(folder))
            stack.enter_context(mock.patch.object(sys, "path", [str(folder), *sys.path]))
            importlib.invalidate_caches()
        try:
            yield
        finally:
            for name in set(sys.modules) - before:
                if code_uri and str(folder) in str(getattr(sys.modules[name], "__file__", "")):
                    del sys.modules[name]


def in_process_tasks(store):
    def each(function, items, **options):
        return enumerate(map(function, items))

    def shuffled(items, *stages, **options):
        return iter(tasks.in_one_process(items, *stages))

    def training_rows(setup, groups):
        return _Rows([table for files in groups for table in fitting.read_training_rows(setup, files)])

    stack = ExitStack()
    stack.enter_context(mock.patch.multiple(tasks, each=each, await_cpu=mock.Mock(), worker_store=lambda root: store))
    stack.enter_context(mock.patch.multiple(tasks, shuffled=shuffled, share=lambda value: lambda: value))
    stack.enter_context(mock.patch.object(fitting, "training_rows", training_rows))
    return stack


class Preprocessor:
    def __init__(self, s3, store, folder):
        self.storage, self.folder = Storage(s3.client), folder
        self.defaults = {"store": store, "aws_conn_id": None}
        self.log, self.xcom, self.context = "", {}, {}

    def plan(self, task_id="t", **arguments):
        operator = recording(RayPreprocessOperator)(task_id=task_id, **{**self.defaults, **arguments})
        operator.store_connection.storage = self.storage
        environment = operator.read_environment(
            self.folder, "code" if (self.folder / "code").exists() else None, operator.runtime_env or {}
        )
        return operator, plan_of(operator, environment, xcom=self.xcom, context=self.context)

    def submit(self, **arguments):
        """A function that runs the job, so that a test can change the world in between."""
        operator, plan = self.plan(**arguments)
        if plan.ready:
            return lambda: {**to_json(plan.ready), "job": False}
        store, spec = operator.open_store(), files_of(operator, plan).spec()
        self.log = logged(operator)

        def run():
            with job_code(store, spec.code_uri), in_process_tasks(store):
                return {**to_json(job.run(_driver(store, spec))), "job": True}

        return run

    def __call__(self, **arguments):
        return self.submit(**arguments)()

    def open(self, result):
        return Dataset.open(self.storage, result["dataset_uri"])

    def frame(self, result, split="train"):
        return self.open(result).to_arrow(split).to_pandas()


def _driver(store, spec):
    return SimpleNamespace(store=store, spec=spec, update=lambda **fields: None, advanced=lambda: None)
