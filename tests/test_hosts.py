"""The operators on a cluster whose nodes have their own addresses, names and temporary folders."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.s3 import S3Server
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support import data
from tests.support.network import Network, can_make_hosts
from tests.support.ranks import QUICK_COMPILER
from tests.support.ray_hosts import RayOnHosts
from tests.support.tasks import Task
from tests.support.training import assert_identical
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="network namespaces need Linux, root and iproute2")

ROWS = data.points(400)
A_HOST_EACH = {"num_workers": 2, "resources_per_worker": {"CPU": 2}}
ON_ONE_HOST = {"num_workers": 2, "scaling_kwargs": {"placement_strategy": "STRICT_PACK"}}


@pytest.fixture(scope="module")
def site(airflow, bare_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with S3Server(folder / "s3") as s3, Network(folder / "hosts", s3.endpoint) as network:
        stack.create_buckets(s3)
        with RayOnHosts(folder / "ray", network, env=s3.credentials_env | QUICK_COMPILER, python=bare_python) as ray:
            ray.add_nodes("a", "b", cpus=2)
            stack.add_connections(airflow, s3, ray, "hosts")

            def run(operator, **arguments):
                return Task(airflow, operator, ray_conn_id="ray_hosts", aws_conn_id="aws_hosts", **arguments)

            for index in range(4):
                data.put(s3, f"s3://raw/points/{index}.csv", ROWS[index * 100 : (index + 1) * 100])
            preparing = {"source": "s3://raw/points", "transform": "features:encode"}
            dataset = run("RayPreprocessOperator", **preparing, splits={"train": 0.8, "val": 0.2}).result()
            yield SimpleNamespace(ray=ray, s3=s3, storage=Storage(s3.client), run=run, dataset=dataset)


def weights(site, result, folder):
    file = Checkpoint.open(site.storage, result["last_checkpoint_uri"]).download(folder)
    return torch.load(file, weights_only=True)["state_dict"]


def test_a_host_has_its_own_name_and_files_and_no_route_out(tmp_path):
    (tmp_path / "tmp").mkdir()
    with Network(tmp_path) as network:
        script = f"hostname; ip route | cut -d' ' -f1; ls {tmp_path}/tmp; touch {tmp_path}/tmp/mine"
        commands = [[*network.on(network.add_host(), tmp_path / "tmp"), "sh", "-c", script] for _ in range(2)]

        said = [subprocess.check_output(command, text=True).split() for command in commands]
        assert "198.18." not in subprocess.check_output(["ip", "route"], text=True)

    assert said == [["host-1", "198.18.0.0/24"], ["host-2", "198.18.0.0/24"]]


def test_a_retrain_across_hosts_gives_the_weights_of_one_host_and_their_scores_and_predictions(site, tmp_path):
    data.write_files(tmp_path, {"folder/shift.txt": "0.25"})
    scale = data.put(site.s3, "s3://raw/scale.npy", np.array([1, 2, 0.5, 1], np.float32))
    training = {
        "model": "on_hosts:FromFiles",
        "object_args": {"scale": scale, "folder": f"{tmp_path}/folder/"},
        "dataset": site.dataset,
        "global_batch_size": 32,
        "trainer_kwargs": {"max_epochs": 2},
    }

    apart = site.run("RayXLATrainOperator", **training, **A_HOST_EACH, checkpoint_format="sharded").result()
    together = site.run("RayXLATrainOperator", **training, **ON_ONE_HOST).result()
    using = {"checkpoint": apart, "device": "cpu", **A_HOST_EACH}
    scores = site.run("RayXLAEvaluateOperator", **using, dataset=site.dataset, split="val").result()
    predicting = {"source": "s3://raw/points", "keep_columns": "id", "single_file": False}
    predicted = site.run("RayXLAPredictOperator", **using, **predicting).result()

    assert (apart["metrics"]["hosts"], together["metrics"]["hosts"]) == (2, 1)
    assert_identical(weights(site, apart, tmp_path), weights(site, together, tmp_path))
    assert scores["metrics"] == pytest.approx(apart["metrics"], rel=1e-5)
    for entry in site.storage.list(f"{predicted['predictions_uri']}/"):
        data.write_files(tmp_path / "parts", {entry.uri.rpartition("/")[2]: site.storage.read(entry.uri)})
    assert (tmp_path / "parts" / "_SUCCESS").exists() and len(list(tmp_path.glob("parts/*.parquet"))) > 1
    expected = Checkpoint.open(site.storage, apart["checkpoint_uri"]).predictor().predict(ROWS).assign(id=ROWS["id"])
    found = pq.read_table(tmp_path / "parts").to_pandas().sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-5)


@pytest.mark.long
def test_a_drained_node_costs_only_the_steps_after_the_checkpoint_that_its_notice_brings(site, tmp_path):
    training = {
        "model": "on_hosts:Gated",
        "dataset": site.dataset,
        "global_batch_size": 2 * 2,
        "trainer_kwargs": {"max_epochs": 1},
        "checkpoint_every": None,
        "device": "cpu",
        **A_HOST_EACH,
    }
    gate = tmp_path / "gate"
    task = site.run("RayXLATrainOperator", **training, model_kwargs={"gate": str(gate)})
    wait_for(gate.exists, "the first steps", 400)

    site.ray.drain("a", 300)
    noticed = wait_for(lambda: task.xcom("checkpoint_uri"), "a checkpoint", 120)
    site.ray.kill_node("a")
    gate.unlink()
    site.ray.add_nodes("a", cpus=2)

    result = task.result()
    assert result["resumed_from_step"] == Checkpoint.open(site.storage, noticed).metadata["step"] < result["step"]
    assert "is about to be preempted, so a checkpoint is saved now" in task.log()
    undisturbed = site.run("RayXLATrainOperator", **{**training, "model": "resumable:Sensitive"}).result()
    assert_identical(weights(site, result, tmp_path), weights(site, undisturbed, tmp_path))
