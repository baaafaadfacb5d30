"""`rayxla check`, with the connections in Airflow's database."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.ray import HEAD
from airflow_provider_rayxla.protocol.check import STEPS
from airflow_provider_rayxla.protocol.progress import WAITING
from tests.support.network import Network, can_make_hosts
from tests.support.ranks import QUICK_COMPILER
from tests.support.ray_hosts import RayOnHosts
from tests.support.waiting import wait_for


def check(airflow, *arguments):
    command = [Path(sys.executable).with_name("rayxla"), "check", *arguments]
    done = subprocess.run(command, env=airflow.env, capture_output=True, text=True)
    return done.returncode, done.stderr + done.stdout


def outcomes(output):
    return dict(re.findall(rf"^({'|'.join(STEPS)}) +(ok|FAILED|not run)", output, re.MULTILINE))


def failed_at(step):
    at = STEPS.index(step)
    return {**dict.fromkeys(STEPS, "not run"), **dict.fromkeys(STEPS[:at], "ok"), step: "FAILED", "clean up": "ok"}


def stored(s3, store):
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    return [entry["Key"] for entry in s3.client().list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])]


@pytest.mark.parametrize(
    ("device", "more", "path"),
    [
        ("xla-cpu", ["--strategy", "fsdp"], "on the host"),
        pytest.param("cpu", ["--forward-credentials"], "in PyTorch's own DDP", marks=pytest.mark.long),
        pytest.param("cpu", ["--strategy=fsdp", "--checkpoint-format=sharded"], "in PyTorch's", marks=pytest.mark.long),
    ],
)
def test_a_sound_cluster_passes(airflow, s3, store, device, more, path):
    code, output = check(airflow, "--device", device, "--num-workers", "2", "--store", store, *more)

    devices = 2 if device == "xla-cpu" else 1
    assert code == 0, output
    assert outcomes(output) == dict.fromkeys(STEPS, "ok")
    assert f"Workers: 2 {device} worker(s) of {devices} device(s)" in output
    assert "Node 127.0.0.1: 8 CPU" in output and "; rank 0, 1\n" in output
    assert "ray 2." in output and "lightning 2." in output
    assert "store: can be written and read" in output
    assert f"Took 10 steps. Gradients were averaged {path}" in output
    assert f"Each of {2 * devices * 8 + 3} rows counted once" in output
    assert "An error on rank 1 alone ended the job" in output
    assert "from step 7 to an unbroken run's weights, bit for bit" in output
    assert "WARNING" not in output
    assert output.strip().endswith("PASS")
    assert stored(s3, store) == []


@pytest.mark.long
def test_a_cluster_without_the_device_fails_and_says_what_is_missing(airflow, tmp_path):
    # The limit also holds for Ray's own start of the job, which takes as long as the machine is busy.
    for seconds in ("10", "60", "300"):
        options = ("--startup-timeout", seconds, "--store", tmp_path)
        code, output = check(airflow, "--device", "gpu", "--num-workers", "2", *options)
        if "did not start within startup_timeout" not in output:
            break

    assert code == 1
    assert "FAIL: StartupTimeoutError" in output
    assert "the cluster has 8 CPU" in output
    assert "Missing: 2 GPU" in output
    assert outcomes(output) == failed_at("start")
    assert "Head 127.0.0.1: 8 CPU" in output and "Node " not in output
    assert list(tmp_path.glob("jobs/*")) == []


def later_lightning(folder):
    """For PYTHONPATH: the installed Lightning under another version number."""
    (folder / "lightning-2.99.0.dist-info").mkdir(parents=True)
    (folder / "lightning-2.99.0.dist-info" / "METADATA").write_text("Name: lightning\nVersion: 2.99.0\n")
    return folder


@pytest.mark.long
def test_a_private_name_that_is_gone_is_named_before_any_step(airflow, s3, store, tmp_path):
    copy = shutil.copytree(Path(find_spec("lightning").origin).parent, later_lightning(tmp_path) / "lightning")
    loop = copy / "pytorch" / "loops" / "training_epoch_loop.py"
    loop.write_text(loop.read_text().replace("_broadcast_sigterm_tensor", "_share_sigterm"))
    environment = json.dumps({"env_vars": {"PYTHONPATH": str(tmp_path)}})

    code, output = check(airflow, "--device", "cpu", "--store", store, "--runtime-env", environment)

    assert (code, outcomes(output)) == (1, failed_at("start")), output
    assert re.search(r"FAIL: .* lightning 2.99.0 has no \S+\._broadcast_sigterm_tensor, .* lightning==2.6.6", output)
    assert stored(s3, store) == []


class Growing(RayOnHosts):
    def add_node(self, **variables):
        self._node_env |= variables
        self.add_nodes("late", cpus=3)


@pytest.mark.long
@pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need Linux, root and iproute2")
def test_a_node_that_starts_for_the_job_is_the_one_that_is_reported(airflow, s3, bare_python, tmp_path):
    store = tmp_path / "store"

    def waits():
        return any(json.loads(path.read_text())["phase"] == WAITING for path in store.glob("jobs/*/progress.json"))

    with (
        Network(tmp_path / "hosts", s3.endpoint) as network,
        ThreadPoolExecutor() as pool,
        Growing(tmp_path / "ray", network, env=QUICK_COMPILER, python=bare_python) as ray,
    ):
        stack.add_connections(airflow, s3, ray, "growing")
        checking = pool.submit(check, airflow, "--conn-id", "ray_growing", "--device", "cpu", "--store", store)
        wait_for(lambda: checking.done() or waits(), "the job to ask for workers")
        ray.add_node(PYTHONPATH=str(later_lightning(tmp_path / "image")))
        code, output = checking.result()

    assert code == 0, output
    head, late = (ray.hosts[name].address for name in (HEAD, "late"))
    assert re.search(rf"Head {head}: .*\n.* lightning 2.6.6,", output)
    assert re.search(rf"Node {late}: 3 CPU.*; rank 0\n.* lightning 2.99.0 \(tested: 2.6.6\)", output)
    assert output.count("WARNING: airflow-provider-rayxla uses private names of lightning 2.99.0") == 2, "once a job"
    assert list(store.glob("jobs/*")) == []


def test_what_cannot_work_is_refused_before_any_job(airflow, ray_cluster):
    jobs = ray_cluster.job_ids()

    code, output = check(airflow, "--device", "cpu", "--devices-per-worker", "2")

    assert (code, ray_cluster.job_ids()) == (1, jobs)
    assert output.splitlines()[-1].startswith("FAIL: ConfigurationError: A cpu worker is one device.")
