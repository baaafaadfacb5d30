"""The fixtures import late, because their modules import Airflow, which must wait for the guards."""

import pytest


@pytest.fixture(scope="module")
def folder(s3, tmp_path_factory):
    """The folder of the cases' DAG file. With it come their sources and their store."""
    from tests.released import cases

    return cases.lay_out(s3, tmp_path_factory.mktemp("dags"))


@pytest.fixture
def ray(s3):
    from tests.released.task_instance import connections, idle_ray

    with idle_ray() as ray, connections(s3, ray):
        yield ray
