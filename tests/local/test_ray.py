import re
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from airflow_provider_rayxla.local.ray import RayCluster
from tests.support.processes import alive, working_in
from tests.support.waiting import wait_for


@pytest.mark.long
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


@pytest.mark.services
@pytest.mark.long
def test_a_head_whose_agent_is_too_slow_is_started_again(tmp_path):
    def agents():
        ours = set(working_in(tmp_path))
        commands = {p: " ".join((p.info["cmdline"] or [])[:3]) for p in psutil.process_iter(["cmdline"]) if p in ours}
        return [
            process for process, command in commands.items() if re.search("dashboard/agent.py|DashboardAgent", command)
        ]

    cluster = RayCluster(tmp_path)
    with ExitStack() as cleanup:
        cleanup.callback(cluster.stop)
        cluster.launch()
        agent = wait_for(agents, "the agent to start", interval=0.1)[0]
        agent.suspend()

        cluster.wait_until_ready()

        assert alive([agent]) == [] and cluster.job_ids() == []
