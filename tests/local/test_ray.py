import subprocess

import pytest

from airflow_provider_rayxla.local.ray import RayCluster
from tests.support.processes import working_in
from tests.support.waiting import wait_for


@pytest.mark.services
def test_a_killed_cluster_loses_its_jobs_and_comes_back_at_the_same_address(tmp_path):
    with RayCluster(tmp_path) as cluster:
        cluster.api.post("/api/jobs/", json={"entrypoint": "touch started; sleep 600"}).raise_for_status()
        wait_for((tmp_path / "started").exists, "the job to start")

        cluster.kill()
        assert working_in(tmp_path) == []

        cluster.start()
        assert cluster.job_ids() == []
        assert cluster.api.get("/api/jobs/", headers={"Authorization": "Bearer wrong"}).status_code == 403
        subprocess.run([cluster.python, "-c", "import ray; ray.init()"], env=cluster.env, check=True)
