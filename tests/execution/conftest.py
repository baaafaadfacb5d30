from itertools import pairwise

import pytest

from tests.support.gated import Gated
from tests.support.proxy import Proxy


@pytest.fixture
def both(airflow, ray_cluster, store, tmp_path):
    """Starts the same task blocking and deferred, side by side, so that one fault hits both."""
    started = []

    def start(modes=("blocking", "deferred"), **arguments):
        pair = [Gated(airflow, ray_cluster, tmp_path, mode, store=store, **arguments) for mode in modes]
        started.extend(pair)
        return pair

    yield start
    for task in started:
        jobs = task.jobs()
        for earlier, later in pairwise(jobs):
            assert earlier["end_time"] <= later["start_time"], "two jobs of one task ran together"
        task.open()


@pytest.fixture
def proxy(ray_cluster):
    """The dashboard under a path prefix."""
    with Proxy(ray_cluster.url, prefix="/clusters/a") as running:
        yield running
