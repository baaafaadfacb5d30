"""`rayxla check`, with the connections in Airflow's database."""

import subprocess
import sys
from pathlib import Path

import pytest


def check(airflow, *arguments):
    command = [Path(sys.executable).with_name("rayxla"), "check", *arguments]
    done = subprocess.run(command, env=airflow.env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("device", "more", "path"),
    [
        ("xla-cpu", ["--strategy", "fsdp"], "on the host"),
        pytest.param("cpu", [], "in PyTorch's own DDP", marks=pytest.mark.long),
    ],
)
def test_a_sound_cluster_passes(airflow, device, more, path):
    code, output = check(airflow, "--device", device, "--num-workers", "2", *more)

    assert code == 0, output
    assert "Node 127.0.0.1: 8 CPU" in output
    assert "ray 2." in output and "lightning 2." in output
    assert "store: can be written and read" in output
    assert f"Gradients met {path}" in output
    assert output.strip().endswith("PASS")


def test_a_cluster_without_the_device_fails_and_says_what_is_missing(airflow):
    # The limit also holds for Ray's own start of the job, which takes as long as the machine is busy.
    for seconds in ("10", "60", "300"):
        code, output = check(airflow, "--device", "gpu", "--num-workers", "2", "--startup-timeout", seconds)
        if "did not start within startup_timeout" not in output:
            break

    assert code == 1
    assert "FAIL: StartupTimeoutError" in output
    assert "the cluster has 8 CPU" in output
    assert "Missing: 2 GPU" in output


def test_what_cannot_work_is_refused_before_any_job(airflow, ray_cluster):
    jobs = ray_cluster.job_ids()

    code, output = check(airflow, "--device", "cpu", "--strategy", "fsdp")

    assert (code, ray_cluster.job_ids()) == (1, jobs)
    assert output.startswith("FAIL: ConfigurationError")
