"""Evaluations, promotions and rollbacks in a real MLflow, and the models that it then loads and serves."""

import json
import os
import subprocess
import sys

import httpx
import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_provider_rayxla import (
    PromoteCheckpointOperator,
    RayXLAEvaluateOperator,
    RollbackModelOperator,
    errors,
    open_checkpoint,
)
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.released.task_instance import TaskInstance
from tests.support import trips
from tests.support.interpreters import LIBRARIES
from tests.support.mlflow import mlflow_command
from tests.support.predicting import Models
from tests.support.proxy import LOSE_REPLY

pytestmark = pytest.mark.directory_store


class Team:
    def __init__(self, preprocess, raw, name):
        trips.upload_days(raw, range(2))
        self.models, self.source, self.name, self.folder = Models(preprocess), raw.prefix, name, preprocess.folder
        self.shared = {**preprocess.defaults, "mlflow_conn_id": "mlflow"}
        self.alias = Alias(Store(Storage(), self.shared["store"]), name, "production")

    def candidate(self, factor, loss, code=None, **arguments):
        """An evaluation's result, for a model that predicts the distance times `factor`."""
        code = code or f"{{'x': f.distance * {factor} + f['at'].dt.hour + (f.origin == 'JFK')}}"
        checkpoint = self.models.train(
            self.source, code, **{"feature_columns": ["distance", "at", "origin"], **arguments}
        )
        scored = {"split": "test", "metrics": {"test_loss": loss}, "report_uri": None}
        return {"checkpoint_uri": checkpoint.uri, "dataset_uri": "d", **scored}

    def run(self, kind, state=(), **arguments):
        self.instance = TaskInstance(self.folder, "run", state)
        return self.instance.execute(kind(task_id="t", model_name=self.name, **self.shared, **arguments))

    def promote(self, candidate, state=(), **arguments):
        rules = {"metric": "test_loss", "confidence": None, "allow_older": True, "allow_seen_rows": True}
        return self.run(PromoteCheckpointOperator, state, candidate=candidate, **rules, **arguments)


@pytest.fixture
def team(preprocess, raw, gateway, name):
    return Team(preprocess, raw, name)


def loaded_by_mlflow(server, name, rows, folder):
    rows.to_parquet(folder / "rows.parquet")
    script = f"""
import json, mlflow, pandas as pd
model = mlflow.pyfunc.load_model("models:/{name}@production")
answers = model.predict(pd.read_parquet("rows.parquet"))
print(json.dumps([model.metadata.signature.inputs.required_input_names(), answers["prediction"].tolist()]))
"""
    variables = {**os.environ, "PYTHONPATH": LIBRARIES, "MLFLOW_TRACKING_URI": server.url}
    done = subprocess.run([sys.executable, "-c", script], env=variables, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_registry_follows_the_alias_through_an_outage_and_serves_the_predictors_answers(
    team, server, gateway, name, tmp_path
):
    first, second = team.candidate(1, 0.5), team.candidate(2, 0.4)
    team.promote(first)
    gateway.fault = lambda method, path: LOSE_REPLY if path.endswith("model-versions/create") else None
    with pytest.raises(errors.MlflowError, match="is at version 2 in the store") as raised:
        team.promote(second)
    assert not isinstance(raised.value, AirflowFailException) and server.version_of(name) == "1"
    gateway.heal()

    assert team.promote(second, team.instance.state)["version"] == 2
    assert (server.version_of(name), len(server.versions(name)), len(team.alias.history())) == ("2", 2, 2)
    assert team.instance.xcom["rayxla_mlflow_url"] == f"{gateway.url}/#/models/{name}/versions/2"
    runs = {run["run_id"]: (run["status"], run["metrics"]["test_loss"]) for run in server.runs(name)}
    assert [runs[version["run_id"]] for version in server.versions(name)] == [("FINISHED", 0.4), ("FINISHED", 0.5)]

    gateway.fault = lambda method, path: 503
    with pytest.raises(errors.MlflowError):
        team.run(RollbackModelOperator)
    gateway.heal()
    with pytest.raises(AirflowSkipException):
        team.promote({**second, "metrics": {"test_loss": 0.9}})
    assert (server.version_of(name), len(server.versions(name))) == ("1", 2)

    rows = trips.day(2).head(5)
    expected = open_checkpoint(first["checkpoint_uri"]).predictor().predict(rows)["prediction"].tolist()
    serve = "models", "serve", "--model-uri", f"models:/{name}@production", "--env-manager", "local"
    with mlflow_command(tmp_path, *serve, MLFLOW_TRACKING_URI=server.url) as url:
        request = {"dataframe_records": json.loads(rows.to_json(orient="records", date_format="iso"))}
        answer = httpx.post(f"{url}/invocations", json=request, timeout=120).json()
    assert [row["prediction"] for row in answer.get("predictions", [])] == expected, answer


def test_a_model_with_groups_is_loaded_and_takes_its_history_in_the_same_table(team, server, name, tmp_path):
    code = "{'x': f.groupby('plane').distance.shift().fillna(0)}"
    candidate = team.candidate(1, 0.5, code, feature_columns=["distance"], group_by="plane", order_by="at")
    team.promote(candidate)
    rows = trips.day(2).sort_values("at").assign(is_history=lambda f: [True] * 40 + [False] * (len(f) - 40))
    rows = rows.astype({"plane": "category"})
    expected = open_checkpoint(candidate["checkpoint_uri"]).predictor().predict(rows[40:], history=rows[:40])

    names, answers = loaded_by_mlflow(server, name, rows, tmp_path)

    assert sorted(names) == ["at", "distance", "is_history", "plane"]
    assert answers == expected["prediction"].tolist() and any(answers)


def test_an_evaluation_adds_its_metrics_and_report_once(groups, gateway, server, name, tmp_path):
    from tests.support.datasets import make_dataset
    from tests.support.loop import Loop
    from tests.support.training import Trainings
    from tests.tracking.test_runs import SPLITS

    loop = Loop(groups, tmp_path)
    dataset = make_dataset(loop.root, **SPLITS)
    train = Trainings(loop.root, groups("cpu-1-worker")[1], dataset_uri=dataset.uri, global_batch_size=16)
    checkpoint = train("resumable:Sensitive", trainer_kwargs={"max_epochs": 1})["checkpoint_uri"]
    result = loop.evaluate(checkpoint, dataset=dataset.uri, split="val")
    operator = RayXLAEvaluateOperator(
        task_id="t", checkpoint=checkpoint, device="cpu", mlflow_conn_id="mlflow", **loop.store
    )

    later = [{**result, "split": "test", "metrics": {"auc": auc}, "report_uri": None} for auc in (0.9, 0.8, 0.7)]
    for one in (result, result, *later):
        operator.finish(TaskInstance(tmp_path, "run").context, one, "job")

    (run,) = server.runs(name)
    assert (
        run["metrics"]["val/val_loss"] == result["metrics"]["val_loss"]
        and run["params"]["model"] == "resumable:Sensitive"
    )
    assert server.steps(run, "val/val_loss") == server.steps(run, "val_loss") == [4]
    assert (run["metrics"]["auc"], run["metrics"]["test/auc"], server.steps(run, "test/auc")) == (0.9, 0.7, [4, 5])
    (file,) = server.files(run, "evaluations")
    report = httpx.get(f"{server.url}/get-artifact", params={"run_uuid": run["run_id"], "path": file}).json()
    assert (report["checkpoint_uri"], report["overall"]["metrics"]) == (checkpoint, result["metrics"])


@pytest.mark.parametrize("alias", ["latest", "v2", "eu.prod"])
def test_an_alias_that_mlflow_cannot_have_is_refused_before_ours_moves(team, alias):
    with pytest.raises(AirflowFailException, match="which MLflow does not allow"):
        team.promote({}, alias=alias)
