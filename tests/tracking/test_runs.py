"""A training task and its run in a real MLflow. Ray is a stand-in, whose jobs run the real workers' code."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_rayxla import RayXLATrainOperator, errors
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.tracking import LOCAL_RUN
from airflow_provider_rayxla.protocol.train import TrainSpec
from tests.support import data, training
from tests.support.clock import Clock
from tests.support.datasets import make_dataset
from tests.support.interpreters import LIBRARIES
from tests.support.proxy import LOSE_REPLY
from tests.support.ranks import RankError
from tests.support.simulation import SimulatedTask
from tests.tracking.conftest import PASSWORD
from tests.user_code.features import encode

SPLITS = {"train": encode(data.points(64)), "val": encode(data.points(16, seed=1))}
# Four steps to an epoch.
OPTIONS = {"max_epochs": 3, "log_every_n_steps": 1, "num_sanity_val_steps": 0}


def add_libraries():
    if str(LIBRARIES) not in sys.path:
        sys.path.append(str(LIBRARIES))


def logger(kind, **arguments):
    return {"class_path": f"lightning.pytorch.loggers.{kind}", "init_args": arguments}


@pytest.fixture
def ranks(groups):
    (ranks := groups("cpu-2-workers")[1]).run(add_libraries)
    return ranks


@pytest.fixture
def trap(tmp_path):
    """The model raises at step 7, for as long as this file exists. The checkpoint before it is that of step 4."""
    (path := tmp_path / "trap").write_text("7 raise")
    return path


class Training(SimulatedTask):
    """Each job trains at once, and ends after 100 seconds."""

    def __init__(self, ranks, *arguments):
        super().__init__(*arguments)
        self.ranks, self.dataset = ranks, make_dataset(self.store.root, **SPLITS)
        self.dashboard.on_submit = self._work

    def _work(self, job):
        spec = from_json(TrainSpec, self.files(job.job_id).spec().params)
        try:
            result = self.ranks.run(training.work, self.store.root, job.job_id, spec, None)[0]
            self.clock.after(100, lambda: self.succeed(job, {k: result[k] for k in list(result)[:-2]}))
        except RankError as error:
            self.failure = errors.UserCodeError(str(error))
            self.clock.after(100, lambda: self.fail(job, self.failure))

    def arguments(self, trap=None, **trainer):
        return {
            "store": self.store.root,
            "aws_conn_id": None,
            "dataset": self.dataset.uri,
            "global_batch_size": 16,
            "model": "tracked:Logging",
            "model_kwargs": {"trap": trap and str(trap)},
            "device": "cpu",
            "num_workers": 2,
            "trainer_kwargs": {**OPTIONS, **trainer},
            "default_args": {"mlflow_conn_id": "mlflow"},
        }

    def train(self, *trap, **trainer):
        return self.run(RayXLATrainOperator, **self.arguments(*trap, **trainer))


@pytest.fixture
def task(request, ranks, gateway, tmp_path, monkeypatch):
    return Training(ranks, Clock(), tmp_path, monkeypatch, getattr(request, "param", False))


@pytest.mark.parametrize("task", [False, True], indirect=True, ids=["blocking", "deferred"])
def test_a_task_is_one_run_through_a_failure_and_its_retry(task, server, gateway, name, trap):
    during = []
    task.clock.after(90, lambda: during.extend(server.runs(name)))
    with pytest.raises(errors.UserCodeError, match="InterruptedError"):
        task.train(trap, max_epochs=2)
    assert [(run["status"], "val_loss" in run["metrics"]) for run in during] == [("RUNNING", True)]
    assert [run["status"] for run in server.runs(name)] == ["FAILED"]
    trap.unlink()

    result = task.train(trap)

    (run,) = server.runs(name)
    assert (run["run_id"], run["status"], result["resumed_from_step"]) == (result["mlflow_run_id"], "FINISHED", 4)
    assert server.steps(run, "val_loss") == [4, 8, 12] and server.steps(run, "step_loss") == list(range(1, 13))
    assert run["metrics"]["val_loss"] == pytest.approx(result["metrics"]["val_loss"])
    assert [value for key, value in run["metrics"].items() if key.startswith("f1_5-")] == [0.5]
    assert (run["params"]["model"], run["params"]["trainer_kwargs.max_epochs"]) == ("tracked:Logging", "2")
    assert (run["tags"]["changed.trainer_kwargs.max_epochs"], run["tags"]["airflow.try_number"]) == ("3", "2")
    assert task.dataset.uri in run["inputs"]["dataset_inputs"][0]["dataset"]["source"]
    assert task.xcom["rayxla_mlflow_url"] == f"{gateway.url}/#/experiments/{run['experiment_id']}/runs/{run['run_id']}"
    stored = [path.read_bytes() for path in Path(task.store.root).rglob("*") if path.is_file()]
    said = json.dumps([task.xcom, task.state_store, task.log, [job.request for job in task.dashboard.jobs.values()]])
    assert not any(secret.encode() in text for secret in (PASSWORD, gateway.token) for text in (*stored, said.encode()))


def test_a_users_logger_joins_the_run_with_no_server_of_its_own(task, server, name, trap):
    own = logger(
        "MLFlowLogger", tracking_uri="http://127.0.0.1:9", log_model=True, tags={"team": "ops"}, run_name="mine"
    )
    with pytest.raises(errors.UserCodeError, match="InterruptedError"):
        task.train(trap, logger=own)
    trap.unlink()

    task.train(trap, logger=own)

    (run,) = server.runs(name)
    assert (run["run_name"], run["tags"]["team"], run["params"]["width"]) == ("mine", "ops", "16")
    assert server.steps(run, "val_loss") == [3, 7, 11] and server.steps(run, "recall") == [0, 1, 2]
    assert server.steps(run, "by hand") == [0] and server.files(run, "notes") == ["notes/id.txt"]
    assert "epoch=2-step=12/epoch=2-step=12.ckpt" in server.files(run, "epoch=2-step=12")
    assert next(Path(task.store.root).rglob("id.txt")).read_text() == run["run_id"]


@pytest.mark.parametrize("task", [True], indirect=True)
def test_a_task_that_is_marked_kills_its_run_and_one_that_starts_over_has_another(task, server, name):
    trigger = task.load_trigger(task.start(RayXLATrainOperator, **task.arguments()).trigger.serialize()[1])
    task.state = "failed"
    asyncio.run(trigger.on_kill())
    assert [(run["status"], server.steps(run, "val_loss")) for run in server.runs(name)] == [("KILLED", [4, 8, 12])]

    task.clear()
    task.start(RayXLATrainOperator, **task.arguments(), seed=1)
    task.clear()
    task.run(RayXLATrainOperator, **task.arguments(), seed=2)

    assert [run["status"] for run in server.runs(name)] == ["KILLED", "KILLED", "FINISHED"]


def test_an_outage_stops_no_training_and_a_lost_reply_makes_no_second_run(task, server, gateway, name):
    gateway.fault = lambda method, path: (
        LOSE_REPLY if path.endswith("runs/create") else 503 * bool(server.runs(name)) or None
    )

    result = task.train()

    assert result["mlflow_run_id"] is None and result["step"] == 12 and task.log.having("MLflow is behind")
    gateway.heal()
    again = task.run(RayXLATrainOperator, **task.arguments(), skip_if_unchanged=True)
    (run,) = server.runs(name)
    assert (run["run_id"], run["status"], server.steps(run, "val_loss")) == (
        again["mlflow_run_id"],
        "FINISHED",
        [4, 8, 12],
    )


def test_a_connection_that_does_not_exist_is_refused_before_the_job(task):
    with pytest.raises(AirflowFailException, match="no connection 'mlfow'"):
        task.run(RayXLATrainOperator, **task.arguments(), mlflow_conn_id="mlfow")
    assert not task.dashboard.jobs


def resumed(ranks, tmp_path, trap, own):
    """Train without the connection: fail once, and resume."""
    train = training.Trainings(tmp_path / "store", ranks, global_batch_size=16, model_kwargs={"trap": str(trap)})
    options = {
        "dataset_uri": make_dataset(train.store.root, **SPLITS).uri,
        "trainer_kwargs": {**OPTIONS, "logger": own},
    }
    with pytest.raises(RankError, match="InterruptedError"):
        train("tracked:Logging", "one", **options)
    trap.unlink()
    return train("tracked:Logging", "one", **options)


def test_without_the_connection_mlflows_logger_continues_its_run_and_logs_the_model(
    ranks, server, name, tmp_path, trap
):
    resumed(
        ranks, tmp_path, trap, logger("MLFlowLogger", experiment_name=name, tracking_uri=server.url, log_model=True)
    )

    (run,) = server.runs(name)
    assert (run["status"], server.steps(run, "val_loss")) == ("FINISHED", [3, 7, 11])
    assert "epoch=2-step=12" in server.files(run)


def test_wandbs_logger_continues_its_run(ranks, tmp_path, trap):
    resumed(ranks, tmp_path, trap, logger("WandbLogger", save_dir=str(tmp_path), offline=True))

    first, second = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert first.name == second.name and all(b"val_loss" in file.read_bytes() for file in (first, second))


SCRIPT = """
import sys, lightning, mlflow, torch
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.demos.boring_classes import BoringModel

logger = MLFlowLogger("scripts", "a name", sys.argv[1])
logger.log_hyperparams({"rate": 1})
logger.experiment.log_inputs(logger.run_id, [mlflow.entities.DatasetInput(mlflow.entities.Dataset("n", "d", "t", "s"))])
lightning.Trainer(max_steps=2, logger=logger).fit(BoringModel())
"""


def load(uri):
    from airflow_provider_rayxla import open_checkpoint

    return type(open_checkpoint(uri).load_model()).__name__


def test_loading_a_script_writes_nothing_to_its_server(groups, gateway, tmp_path):
    (ranks := groups("cpu-1-worker")[1]).run(add_libraries)
    train = training.Trainings(tmp_path / "store", ranks)
    code_uri = train.archive(data.write_files(tmp_path / "code", {"train.py": SCRIPT}))

    result = train("train.py", script=["train.py", gateway.url], code_uri=code_uri, is_tracked=True)

    assert ranks.run(load, result["checkpoint_uri"]) == ["BoringModel"] and gateway.requests == []


def test_in_a_job_of_rayxla_run_the_client_reaches_no_server_from_its_import_on(gateway, tmp_path):
    script = f"""
import airflow_provider_rayxla.cluster, mlflow
mlflow.set_tracking_uri({gateway.url!r})
mlflow.set_experiment("team")
with mlflow.start_run():
    mlflow.log_metric("direct", 1)
    mlflow.log_text("text", "a.txt")
print("logged")
mlflow.MlflowClient().create_registered_model("m")
"""
    variables = {**os.environ, "PYTHONPATH": LIBRARIES, LOCAL_RUN: "1"}

    done = subprocess.run([sys.executable, "-c", script], env=variables, cwd=tmp_path, capture_output=True, text=True)

    assert (done.stdout, gateway.requests) == ("logged\n", []) and "ConfigurationError: Here" in done.stderr, (
        done.stderr
    )
