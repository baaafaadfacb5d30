import pytest
from ray.exceptions import RayActorError

from airflow_provider_rayxla.cluster.runtime.failures import root_cause
from airflow_provider_rayxla.errors import OutOfMemoryError, WorkerLostError


@pytest.mark.parametrize(
    ("report", "kind"),
    [
        ("1 worker(s) were killed due to the node running low on memory.", OutOfMemoryError),
        ("Some common causes include: (1) the process was killed by the OOM killer due to high memory usage", None),
    ],
)
def test_a_death_is_put_down_to_memory_only_when_ray_knows_that(report, kind):
    assert type(root_cause(RayActorError(error_msg=report))) is (kind or WorkerLostError)
