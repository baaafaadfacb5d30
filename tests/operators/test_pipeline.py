"""Preprocessing and training through the real scheduler, on a cluster that has neither Airflow nor this package."""

import json
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support import data
from tests.support.interpreters import THIS_PACKAGE, python_without
from tests.support.tasks import Task
from tests.user_code import features, models

USER_CODE = Path(models.__file__).parent
SCALE = np.array([1, 2, 0.5, 1], np.float32)
ROWS = data.points(330)


@pytest.fixture(scope="module")
def pipeline(airflow, s3):
    store, raw = f"s3://mlops/{uuid.uuid4().hex}", data.raw_prefix()
    for index in range(3):
        data.put(s3, f"{raw}/{index}.csv", ROWS[index * 110 : (index + 1) * 110])
    preprocess = {"store": store, "source": f"{raw}/*.csv", "transform": "features:encode"}
    dataset = Task(airflow, "RayPreprocessOperator", **preprocess).result()
    train = {"store": store, "dataset": dataset, "num_workers": 2, "global_batch_size": 32}
    observed = {
        **train,
        "model": "models:Observed",
        "object_args": {"scale": data.put(s3, f"{raw}/scale.npy", SCALE)},
        "shuffle": False,
        "seed": 7,
        "trainer_kwargs": {"max_epochs": 2},
    }
    task = Task(airflow, "RayXLATrainOperator", **observed, deferrable=True)
    return SimpleNamespace(
        preprocess=preprocess, dataset=dataset, train=train, observed=observed, task=task, trained=task.result()
    )


def test_two_xla_workers_end_with_the_weights_of_one_plain_process(pipeline, s3):
    torch.manual_seed(7)
    reference = models.Regression(SCALE)
    optimizer = reference.configure_optimizers()
    columns = {name: torch.tensor(values) for name, values in features.encode(ROWS).items()}
    for start in [*range(0, 320, 32)] * 2:
        optimizer.zero_grad()
        reference.loss({name: values[start : start + 32] for name, values in columns.items()}).backward()
        optimizer.step()

    trained = Checkpoint.open(Storage(s3.client), pipeline.trained["checkpoint_uri"]).load_model()

    torch.testing.assert_close(trained.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    assert pipeline.trained["step"] == 20
    assert pipeline.trained["metrics"] == {"on_xla": 1, "workers": 2, "has_airflow": 0}
    assert "The incomplete last batch of 10 rows is dropped" in pipeline.task.log()


def test_each_key_of_the_result_is_in_xcom_singly(pipeline):
    keys = "checkpoint_uri last_checkpoint_uri metrics epoch step resumed_from_step run_uri dataset_uri job_id"
    assert set(pipeline.trained) == {*keys.split(), "artifacts_uri"}
    assert {key: pipeline.task.xcom(key) for key in pipeline.trained} == pipeline.trained


def test_a_second_run_submits_no_preprocessing_job(pipeline, airflow, ray_cluster):
    jobs = ray_cluster.job_ids()

    again = Task(airflow, "RayPreprocessOperator", **pipeline.preprocess).result()

    assert ray_cluster.job_ids() == jobs
    assert (pipeline.dataset["cache"], again["cache"], again["job_id"]) == ("miss", "hit", None)
    assert again["dataset_uri"] == pipeline.dataset["dataset_uri"]


def test_an_unchanged_training_is_skipped_and_its_result_can_be_promoted(pipeline, airflow, ray_cluster):
    jobs = ray_cluster.job_ids()

    again = Task(airflow, "RayXLATrainOperator", **pipeline.observed, skip_if_unchanged=True).result()
    model = {"store": pipeline.train["store"], "model_name": "observed", "metric": "workers", "metric_mode": "max"}
    promoted = Task(airflow, "PromoteCheckpointOperator", candidate=[again], **model).result()

    assert (again, ray_cluster.job_ids()) == ({**pipeline.trained, "job_id": None}, jobs)
    assert promoted["checkpoint_uri"] == pipeline.trained["checkpoint_uri"]


def test_stock_lightning_loads_the_checkpoint_without_xla_or_this_package(pipeline, s3, tmp_path):
    python = python_without(tmp_path / "python", "torch_xla*", "_XLAC*", *THIS_PACKAGE)
    script = f"""
import importlib.util, json, torch, models
assert not any(map(importlib.util.find_spec, ["torch_xla", "airflow_provider_rayxla"]))
model = models.Observed.load_from_checkpoint({pipeline.trained["checkpoint_uri"]!r}, scale={SCALE.tolist()})
print(json.dumps(model(torch.eye(4)).tolist()))
"""
    output = subprocess.run([python, "-c", script], cwd=USER_CODE, env=s3.env, capture_output=True, text=True)

    assert output.returncode == 0, output.stderr
    ours = Checkpoint.open(Storage(s3.client), pipeline.trained["checkpoint_uri"]).load_model()
    assert json.loads(output.stdout) == pytest.approx(ours(torch.eye(4)).tolist())


def test_the_task_fails_with_the_error_of_the_rank_that_raised_once_and_keeps_what_the_other_wrote(
    pipeline, airflow, s3
):
    task = Task(airflow, "RayXLATrainOperator", **pipeline.train, model="models:FailsOnRankOne", deferrable=True)

    error = task.error()

    assert (error["type"], error["rank"]) == ("UserCodeError", 1)
    assert error["message"] == "ValueError: this batch is cursed"
    assert error["traceback"].splitlines()[1].endswith("in training_step")
    assert task.log().count("ValueError: this batch is cursed") == 1
    assert "Restart" not in task.log()
    assert Storage(s3.client).read(f"{task.xcom('artifacts_uri')}/batch.txt") == b"2"
    report = task.xcom("rayxla_progress")
    assert (report["failed_step"], [step for step, _ in report["curves"]["loss"]]) == (3, [1, 2])


def test_a_lone_worker_that_is_lost_starts_again_and_on_the_cpu_it_imports_no_xla(pipeline, airflow, tmp_path):
    given = {"store": pipeline.train["store"], "dataset": pipeline.dataset, "device": "cpu"}
    model = {"model": "models:DiesOnce", "model_kwargs": {"fuse": str(fuse := tmp_path / "fuse")}}
    training = {"global_batch_size": 32, "trainer_kwargs": {"max_steps": 1}}
    given["checkpoint"] = Task(airflow, "RayXLATrainOperator", **given, **model, **training).result()

    fuse.write_text("SIGTERM")
    evaluation = Task(airflow, "RayXLAEvaluateOperator", **given, split="train", intervals=False)
    assert (evaluation.result()["rows"], evaluation.result()["metrics"]) == (len(ROWS), {"has_torch_xla": 0})
    assert "A worker died. Restart 1 of 3." in evaluation.log()
    fuse.write_text("SIGKILL")
    prediction = Task(airflow, "RayXLAPredictOperator", **given)
    assert prediction.result()["rows"] == len(ROWS)
    assert not fuse.exists() and "constructor arguments" not in prediction.log()


@pytest.mark.parametrize("module", ["airflow", "airflow_provider_rayxla"])
def test_the_cluster_of_these_tests_cannot_import(ray_cluster, module, tmp_path):
    assert subprocess.run([ray_cluster.python, "-c", f"import {module}"], cwd=tmp_path).returncode == 1
    assert subprocess.run([sys.executable, "-c", f"import {module}"], cwd=tmp_path).returncode == 0
