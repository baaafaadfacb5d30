"""What loop.py runs on its ranks: a job's driver and its worker in one process, with stand-ins for Ray."""

import sys
from contextlib import ExitStack, chdir, contextmanager
from types import SimpleNamespace
from unittest import mock

from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store


@contextmanager
def job(root, code_uri, spec, job_id):
    from tests.support.preprocessing import in_process_tasks
    from tests.support.training import own_modules

    store = Store(Storage(), root)
    given = SimpleNamespace(job_id=job_id, imports=[], params=to_json(spec))
    with own_modules(), in_process_tasks(store), ExitStack() as stack:
        if code_uri:
            folder = node_cache.unpacked_code(store.storage, code_uri)
            sys.path.insert(0, str(folder))
            stack.enter_context(chdir(folder))
        stack.enter_context(mock.patch("airflow_provider_rayxla.cluster.runtime.object_store.check_fits"))
        yield SimpleNamespace(store=store, spec=given, update=lambda **fields: None, advanced=lambda: None)


def evaluate(*arguments):
    from airflow_provider_rayxla.cluster.evaluate import job as evaluation
    from airflow_provider_rayxla.distributed import process

    def run(import_work, payload):
        return import_work()(mock.Mock(rank=process.current().rank), payload())

    with job(*arguments) as driver, mock.patch.object(evaluation, "Workers", lambda *_, **__: SimpleNamespace(run=run)):
        result = evaluation.run(driver)
        return result and to_json(result)


def predict(*arguments):
    from airflow_provider_rayxla.cluster.predict import actor
    from airflow_provider_rayxla.cluster.predict import job as prediction

    def on_actors(kind, given, count, workers, **options):
        with mock.patch.object(actor, "Link"), mock.patch.object(kind, "_start"):
            return kind(*given)({"id": range(count)}).to_pylist()

    with (
        job(*arguments) as driver,
        mock.patch.object(prediction, "Workers"),
        mock.patch.object(prediction.tasks, "on_actors", on_actors),
    ):
        return to_json(prediction.run(driver))
