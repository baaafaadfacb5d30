"""Training on the real services: large arguments, and runs that are killed."""

import os
import signal
import zlib

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from safetensors.torch import save

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import DataError
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import states
from airflow_provider_rayxla.store.root import Store
from tests.support import data
from tests.support.datasets import make_dataset
from tests.support.proxy import HANG, Proxy
from tests.support.tasks import Task
from tests.support.training import Trainings, assert_identical, weights
from tests.support.waiting import wait_for
from tests.user_code.features import encode

SPLITS = {"train": encode(data.points(200)), "val": encode(data.points(30, seed=1))}


@pytest.fixture
def train(airflow, s3, store):
    dataset = make_dataset(store, 45, Storage(s3.client), **SPLITS)

    def start(model, **arguments):
        given = {"store": store, "dataset": dataset.uri, "global_batch_size": 16, "seed": 3, "deferrable": True}
        return Task(airflow, "RayXLATrainOperator", model=model, **{**given, **arguments})

    return start


def driver_of(job_id):
    """Among this process's own descendants."""
    children = psutil.Process().children(recursive=True)
    return next(child for child in children if child.status() != "zombie" and child.cmdline()[-1:] == [job_id])


@pytest.mark.parametrize(
    ("shape", "workers"),
    [
        ("ddp-2-workers", {"num_workers": 2}),
        pytest.param("fsdp-4-devices", {"strategy": "fsdp", "devices_per_worker": 4}, marks=pytest.mark.long),
    ],
)
def test_kills_of_a_worker_the_driver_in_an_upload_and_the_cluster_change_no_bit(
    train, groups, airflow, ray_cluster, s3, store, tmp_path, shape, workers
):
    options = {"collate": "resumable:jitter", "trainer_kwargs": {"max_epochs": 3, "accumulate_grad_batches": 2}}
    trap, storage = tmp_path / "trap", Storage(s3.client)

    def reached(step, saved):
        """The id of a worker that is held at `step`, once the checkpoint of step `saved` is in the store."""
        pid = int(
            wait_for(lambda: (path := trap.with_suffix(".pid")).exists() and path.read_text(), f"step {step}", 300)
        )
        trap.with_suffix(".pid").unlink()
        wait_for(lambda: any(f"step-{saved}.ckpt.json" in e.uri for e in storage.list(f"{store}/runs/")), "the upload")
        return pid

    with Proxy(s3.endpoint) as proxy:
        trap.write_text("3 wait")
        through_proxy = {"env_vars": {"AWS_ENDPOINT_URL_S3": proxy.url, "OMP_NUM_THREADS": "1"}}
        task = train(
            "resumable:Sensitive",
            retried=True,
            model_kwargs={"trap": str(trap)},
            checkpoint_every=2,
            runtime_env=through_proxy,
            **options,
            **workers,
        )
        worker = reached(3, saved=2)
        assert wait_for(lambda: task.xcom("checkpoint_uri"), "the checkpoint in XCom").endswith("step-2.ckpt")
        trap.write_text("11 wait")
        proxy.fault = lambda method, path: HANG if method == "PUT" and path.endswith("step-10.ckpt.json") else None
        os.kill(worker, signal.SIGKILL)

        reached(11, saved=8)
        wait_for(lambda: proxy.faults(HANG), "the upload to be under way")
        wait_for(lambda: "Resuming from step 2," in task.log(), "the restart to be logged")
        assert (
            "A worker died (rank" in task.log() and "Restart 1 of 3" in task.log() and task.instance["try_number"] == 1
        )
        trap.write_text("15 wait")
        proxy.heal()
        driver_of(task.xcom("job_id")).kill()

        reached(15, saved=14)
        wait_for(lambda: "Resuming from step 8," in task.log(2), "the retry to resume")
        ray_cluster.kill()
        ray_cluster.start()
        assert task.error(try_number=2)["type"] == "JobLostError"
        task.clear()
        result = task.result(try_number=3)

    assert result["resumed_from_step"] == 14
    strategy, ranks = groups(shape)
    local = make_dataset(tmp_path / "store", 45, **SPLITS)
    undisturbed = Trainings(tmp_path / "store", ranks, strategy)(
        "resumable:Sensitive", dataset_uri=local.uri, global_batch_size=16, **options
    )
    killed = Checkpoint.open(storage, result["last_checkpoint_uri"]).download(tmp_path / "killed.ckpt")
    assert_identical(torch.load(killed)["state_dict"], weights(undisturbed))
    history = Run(Store(storage, store), result["run_uri"]).history()
    assert {step for chunk in history for step, _ in chunk["series"].get("loss", [])} == set(range(19))


@pytest.mark.long
def test_every_kind_of_argument_and_800_mb_arrive_whole_on_two_workers_and_stay_out_of_the_checkpoint(
    train, s3, store, tmp_path
):
    raw, storage = data.raw_prefix(), Storage(s3.client)
    big = np.arange(100_000_000)
    np.save(tmp_path / "big.npy", big)
    storage.upload(tmp_path / "big.npy", f"{raw}/big.npy")
    np.savez(tmp_path / "arrays.npz", a=[1, 2])
    torch.save({"nested": [torch.tensor([[5.0]])], "shift": torch.zeros(1)}, tmp_path / "tensors.pt")
    data.write_files(tmp_path, {"folder/sub/f.txt": "in a folder"})
    object_args = {
        "big": f"{raw}/big.npy",
        "arrays": str(tmp_path / "arrays.npz"),
        "tensors": str(tmp_path / "tensors.pt"),
        "folder": f"{tmp_path}/folder/",
        "safe": data.put(s3, f"{raw}/w.safetensors", save({"w": torch.ones(2, dtype=torch.bfloat16)})),
        "table": data.put(s3, f"{raw}/t.parquet", pd.DataFrame({"c": [3]})),
        "settings": data.put(s3, f"{raw}/s.json", b'{"k": [null]}'),
        "raw": data.put(s3, f"{raw}/blob", b"\0raw"),
        "state": {
            "state_uri": data.put(s3, f"{store}/states/s.state", states.encode_state({"means": np.ones(2, "f")}))
        },
    }
    model_kwargs = {"crc": zlib.crc32(big.data), "listed": list(range(50_000))}

    task = train(
        "odd_models:Receiving",
        device="cpu",
        num_workers=2,
        object_args=object_args,
        model_kwargs=model_kwargs,
        trainer_kwargs={"max_epochs": 1},
    )

    checkpoint = Checkpoint.open(storage, task.result()["checkpoint_uri"])
    assert checkpoint.metadata["size"] < 500_000
    records = checkpoint.metadata["object_args"]
    assert set(records) == set(object_args)
    assert all(record["uri"].startswith("s3://") and record["sha256"] for record in records.values())
    data.put(s3, object_args["raw"], b"\0new")
    storage.delete([object_args["big"]])
    checkpoint.load_model()
    data.put(s3, records["raw"]["copy_uri"], b"\0new")
    with pytest.raises(DataError, match=r"'raw' .* has changed"):
        checkpoint.load_model()
    storage.delete([records["big"]["copy_uri"]])


def test_an_argument_too_large_for_the_object_store_is_refused_with_both_sizes(airflow, tmp_path):
    huge = data.write_files(tmp_path, {"store/mine/huge.npy": ""}) / "store/mine/huge.npy"
    os.truncate(huge, 5_000_000_000)
    given = {"store": str(tmp_path / "store"), "model": "models:Regression", "object_args": {"scale": str(huge)}}

    error = Task(airflow, "RayXLATrainOperator", retried=True, **given).error()

    assert "which holds 1.1 GB" in error["message"] and "object_args['scale'] (5.0 GB)" in error["message"]
