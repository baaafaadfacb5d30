import gc
import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.airflow import AirflowInstance
from airflow_provider_rayxla.local.isolation import GUARDS, hostname, is_foreign
from airflow_provider_rayxla.local.ray import RayCluster
from airflow_provider_rayxla.local.s3 import S3Server
from tests.support import data, oldest_airflow
from tests.support.interpreters import AIRFLOW, THIS_PACKAGE, UNUSED_BUT_IMPORTED, python_without
from tests.support.postgres import Postgres, can_run_postgres
from tests.support.ranks import QUICK_COMPILER, SHAPES, Ranks

SHARED_SERVICES = {"ray_cluster", "airflow"}
# One lane runs all tests that share services, so those start once. They stop when it is done, since even idle they cost
# much of a core. The lifecycle's tests have time limits to meet, so they come first, beside the ranks, which yield the
# CPU. That lane goes on to the tests with services of their own, and the short ones even out the end.
STAGES = ["lifecycle", "shared", "ranks", "own", "plain"]
GROUPS = {"lifecycle": "shared", "shared": "shared", "ranks": "ranks"}

_shared = ExitStack()


def pytest_configure(config):
    """Guard this process before any test module imports Airflow, Ray or Lightning."""
    # With Airflow and torch imported, each full garbage collection takes about a second.
    gc.set_threshold(50_000)
    home = tempfile.mkdtemp(prefix="rayxla-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in list(os.environ):
        if is_foreign(name) and not name.startswith("PYTEST_"):
            del os.environ[name]
    # Without bytecode, every task and every process of a job would compile this package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        GUARDS,
        # Once torch-xla may not ask Google's metadata host, every Trainer needs a type that it can parse.
        TPU_ACCELERATOR_TYPE="v4-8",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AIRFLOW_HOME=home,
        RAYXLA_CACHE_DIR=f"{home}/node-cache",
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        AIRFLOW__CORE__HOSTNAME_CALLABLE=f"{hostname.__module__}.{hostname.__name__}",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group stays in one lane, and the lanes take the groups in the order of `STAGES`."""
    for item in items:
        stage = _stage_of(item)
        item.add_marker(pytest.mark.xdist_group(GROUPS.get(stage, f"{stage}-{item.path.stem}")))
        if stage != "plain" and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: STAGES.index(_stage_of(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or not SHARED_SERVICES.intersection(nextitem.fixturenames):
            _shared.close()


def _stage_of(item):
    if SHARED_SERVICES.intersection(item.fixturenames):
        return "lifecycle" if item.path.parent.name == "execution" else "shared"
    if item.get_closest_marker("services"):
        return "own"
    # The tests of tracking/ share one MLflow server, and most of them need ranks.
    return "ranks" if {"groups", "gateway"}.intersection(item.fixturenames) else "plain"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        stack.create_buckets(server)
        yield server


@pytest.fixture(scope="session")
def gcs():
    from tests.support.gcs import Emulator  # imports Google's client, which must wait for the guards

    with Emulator() as emulator:
        yield emulator


@pytest.fixture
def store(request, s3, tmp_path_factory):
    if request.node.get_closest_marker("directory_store"):
        return str(tmp_path_factory.mktemp("store"))
    return f"s3://{stack.STORE_BUCKET}/{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def quick_python(tmp_path_factory):
    return python_without(tmp_path_factory.mktemp("quick-python"), *UNUSED_BUT_IMPORTED)


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A cluster's Python as users have it, in which neither Airflow nor this package can be imported."""
    return python_without(tmp_path_factory.mktemp("bare-python"), *AIRFLOW, *THIS_PACKAGE, *UNUSED_BUT_IMPORTED)


@pytest.fixture(scope="session")
def ray_cluster(s3, bare_python, tmp_path_factory):
    # The watcher is one more process for every job to start. The demo, the examples and the drill run with it.
    env = {**s3.credentials_env, **QUICK_COMPILER, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
    with _shared.enter_context(ExitStack()) as services:
        cluster = services.enter_context(RayCluster(tmp_path_factory.mktemp("ray"), env=env, python=bare_python))
        yield cluster


@pytest.fixture(scope="session")
def airflow(s3, ray_cluster, quick_python, tmp_path_factory):
    """On PostgreSQL and under a path prefix, unlike the demo's Airflow. The user `outsider` may see one DAG."""
    tests = Path(__file__).parent
    settings = {
        **stack.AIRFLOW_ENV,
        "AIRFLOW__SCHEDULER__ALLOWED_RUN_ID_PATTERN": ".*",
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "True",
        # Airflow's own pages would keep the API server and the browser busy. Ours refresh by themselves.
        "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "600",
        "AIRFLOW__CORE__TEST_CONNECTION": "Enabled",
        "AIRFLOW__CORE__AUTH_MANAGER": "hiding.HidingAuthManager",
        "PYTHONPATH": str(tests / "support" / "auth"),
    }
    options = {"env": settings, "path_prefix": "/team/airflow", "viewers": ["outsider"]}
    kind = oldest_airflow.OldestAirflow if oldest_airflow.PYTHON else partial(AirflowInstance, python=quick_python)
    with _shared.enter_context(ExitStack()) as services:
        if can_run_postgres():
            database = services.enter_context(Postgres(tmp_path_factory.mktemp("postgres")))
            settings["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = database.url
        instance = services.enter_context(kind(tmp_path_factory.mktemp("airflow"), tests / "dags", **options))
        stack.add_connections(instance, s3, ray_cluster)
        yield instance


@pytest.fixture
def preprocess(s3, store, tmp_path):
    from tests.support.preprocessing import Preprocessor  # imports Airflow, which must wait for the guards

    return Preprocessor(s3, store, tmp_path)


@pytest.fixture
def raw(s3):
    """`raw(name, content)` uploads a source file. `raw.prefix` is the folder."""

    def put(name, content):
        return data.put(s3, f"{put.prefix}/{name}", content)

    put.prefix = data.raw_prefix()
    return put


@pytest.fixture(scope="session")
def groups():
    """`groups(shape)` gives a strategy's name and ranks, which start on first use and serve all later tests."""
    started = {}

    def get(shape):
        strategy, *settings = SHAPES[shape]
        if settings[0] == "gpu":
            import torch

            if torch.cuda.device_count() < settings[1]:
                pytest.skip(f"needs {settings[1]} GPU(s)")
        return strategy, started.setdefault(tuple(settings), Ranks(*settings))

    yield get
    for ranks in started.values():
        ranks.stop()
