import subprocess
import sys
from contextlib import contextmanager

import pytest

from airflow_provider_rayxla.devices import get_device, neuron_cache
from airflow_provider_rayxla.devices.neuron_cache import CompileLocks
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.waiting import wait_for

GRAPH = "neuronxcc-2.22/MODULE_1+2/model.hlo_module.pb"
LOCK = f"{GRAPH}.lock"


@pytest.fixture(params=["s3", "directory"])
def cache(request, s3, store, tmp_path):
    locks = CompileLocks(Storage(s3.client), f"{store if request.param == 's3' else tmp_path}/compiled")
    for name in (GRAPH, LOCK):
        locks.storage.write(f"{locks.cache}/{name}", b"")
    return locks


def graph_files(cache):
    return [entry.uri.removeprefix(f"{cache.cache}/") for entry in cache.storage.list(f"{cache.cache}/neuronxcc")]


@contextmanager
def compiler(folder):
    (folder / "neuronx-cc").write_text("print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, folder / "neuronx-cc", "compile"], **pipes) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_lock_stays_while_another_job_compiles_and_goes_once_that_is_killed(cache, tmp_path):
    other_job = CompileLocks(cache.storage, cache.cache)
    cache.sweep()
    with compiler(tmp_path):
        for _ in range(2):
            other_job.mark_if_compiling()
            cache.sweep()
            assert graph_files(cache) == [GRAPH, LOCK]

    other_job.mark_if_compiling()
    cache.sweep()

    assert graph_files(cache) == [GRAPH]


def test_a_lock_that_was_just_taken_stays(cache):
    cache.sweep()
    cache.storage.write(f"{cache.cache}/neuronxcc-2.22/MODULE_3+2/model.hlo_module.pb.lock", b"")

    cache.sweep()

    assert graph_files(cache) == [GRAPH, "neuronxcc-2.22/MODULE_3+2/model.hlo_module.pb.lock"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_worker_frees_the_stores_cache_but_not_the_users_own(cache, make_group, variables, monkeypatch):
    neuron, group, pauses = get_device("neuron"), make_group("neuron_cores", [[[0]]], compile_cache=cache.cache), []

    class Clock:
        def sleep(self, seconds):
            pauses.append(seconds)
            if LOCK not in graph_files(cache):
                ended.append(sum(pauses[:-1]))
                sys.exit()

    ended = []
    monkeypatch.setattr(neuron_cache, "time", Clock())
    variables["NEURON_COMPILE_CACHE_URL"] = "/mine"
    with monkeypatch.context() as patch:
        patch.setattr("threading.Thread", None)
        neuron.watch_compile_cache(cache.storage, group, 0)

    del variables["NEURON_COMPILE_CACHE_URL"]
    variables |= neuron.environment(group, 0)
    neuron.watch_compile_cache(cache.storage, group, 0)

    assert wait_for(lambda: ended, "the lock to go", interval=0.02) == [120]
