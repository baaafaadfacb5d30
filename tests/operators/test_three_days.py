import io
import time

import numpy as np
import pandas as pd
import pytest
import torch

from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from tests.released.result_keys import missing_keys
from tests.support import data
from tests.support.tasks import Task
from tests.support.waiting import wait_for

FEATURES = """
import numpy as np
def encode(frame):
    return {{"x": frame[list("{columns}")].to_numpy(np.float32), "y": frame["y"].to_numpy(np.float32)}}
"""
MODEL = """
import lightning, torch
class Line(lightning.LightningModule):
    def __init__(self, lr: float):
        super().__init__()
        self.lr, self.{name} = lr, torch.nn.Linear({width}, 1)
    def predict_step(self, batch):
        return self.{name}(batch["x"]).squeeze(1)
    def training_step(self, batch):
        return (self.predict_step(batch) - batch["y"]).square().mean()
    def {scoring}(self, batch):
        self.log("error", self.training_step(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)
"""


@pytest.mark.long
def test_three_days_then_a_rollback_a_pruning_and_a_prediction_with_the_old_model(airflow, s3, store, tmp_path):
    raw, storage = data.raw_prefix(), Storage(s3.client)
    coming = data.points(45, seed=9).assign(name=[f"row {index}" for index in range(45)])
    for key, value in {
        "line_store": store,
        "line_source": data.put(s3, f"{data.raw_prefix()}/coming.csv", coming),
    }.items():
        airflow.api.post("/variables", json={"key": key, "value": value}).raise_for_status()

    def finished(dag_id, run_id):
        wait_for(lambda: airflow.run_state(dag_id, run_id) in ("success", "failed"), f"a run of {dag_id}", 900)
        tasks = {ti["task_id"]: ti["state"] for ti in airflow.task_instances(dag_id, run_id)}
        assert "failed" not in tasks.values(), [
            airflow.task_log(dag_id, run_id, t) for t in tasks if tasks[t] == "failed"
        ]
        return {
            task: airflow.xcom(dag_id, run_id, task) or airflow.xcom(dag_id, run_id, task, "rejection")
            for task in tasks
        }

    def day(**conf):
        return finished(
            "retrain", airflow.trigger("retrain", {"store": store, "code": str(tmp_path), "source": raw, **conf})
        )

    def events(name):
        asset = next(a for a in airflow.api.get("/assets").json()["assets"] if a["name"] == name)
        found = airflow.api.get("/assets/events", params={"asset_id": asset["id"], "order_by": "timestamp"}).json()
        return [event["extra"] for event in found["asset_events"]]

    def by_hand(checkpoint_uri, columns, frame):
        model = Checkpoint.open(storage, checkpoint_uri).load_model()
        return model.predict_step({"x": torch.tensor(frame[list(columns)].to_numpy(np.float32))}).detach().numpy()

    def triggered_prediction(count):
        def runs():
            return airflow.api.get("/dags/on_promotion/dagRuns", params={"order_by": "run_after"}).json()["dag_runs"]

        wait_for(lambda: len(runs()) == count, "the asset to trigger prediction")
        result = finished("on_promotion", runs()[-1]["dag_run_id"])["predict"]
        assert [entry.uri for entry in storage.list(result["predictions_uri"])] == [
            f"{result['predictions_uri']}/predictions.parquet"
        ]
        frame = pd.read_parquet(io.BytesIO(storage.read(f"{result['predictions_uri']}/predictions.parquet")))
        assert frame["name"].tolist() == coming["name"].tolist()
        return frame["prediction"].to_numpy()

    # Day one: there is no champion, and the first model sees only one of the features.
    rows = [data.points(200, seed, first_id=200 * seed) for seed in (0, 1)]
    data.put(s3, f"{raw}/0.csv", rows[0])
    first_code = {
        "features.py": FEATURES.format(columns="b"),
        "model.py": MODEL.format(name="narrow", width=1, scoring="validation_step"),
    }
    data.write_files(tmp_path, first_code)
    one = day()
    champion = one["train"]["checkpoint_uri"]
    assert (one["old"]["metrics"], one["old"]["job_id"]) == (None, None)
    assert one["promote"].items() >= {"checkpoint_uri": champion, "previous_checkpoint_uri": None, "version": 1}.items()
    assert events("points") == [one["preprocess"]]

    # Day two: one more file, and a model that learns nothing.
    data.put(s3, f"{raw}/1.csv", rows[1])
    two = day(lr=0)
    assert (two["preprocess"]["files_processed"], two["preprocess"]["files_reused"]) == (1, 1)
    assert all(f"{two[task]['metrics']['error']:.6g}" in two["promote"] for task in ("new", "old"))
    assert len(events("line@production")) == 1

    # Day three: neither the new transform nor the new class fits the champion's weights.
    airflow.api.patch("/dags/on_promotion", json={"is_paused": False}).raise_for_status()
    data.write_files(
        tmp_path,
        {
            "features.py": FEATURES.format(columns="abcd"),
            "model.py": MODEL.format(name="wide", width=4, scoring="test_step"),
        },
    )
    three = day()
    held_out = Dataset.open(storage, three["preprocess"]["dataset_uri"]).to_arrow("test").to_pandas()
    assert three["old"]["rows"] == three["new"]["rows"] == len(held_out)
    errors = by_hand(champion, "b", pd.DataFrame(np.stack(held_out.x), columns=list("abcd"))) - held_out.y
    assert three["old"]["metrics"]["error"] == pytest.approx((errors**2).mean(), rel=1e-5)
    assert three["promote"]["version"] == 2 and not missing_keys("RayXLAEvaluateOperator", three["old"])
    assert triggered_prediction(1) == pytest.approx(by_hand(three["train"]["checkpoint_uri"], "abcd", coming), abs=1e-5)
    # Only now: Airflow answers 500 for an event as long as a run that it triggered is queued.
    assert (
        events("line@production")[-1].items()
        >= {key: three["new"][key] for key in ("checkpoint_uri", "metrics")}.items()
    )

    # Everything but what the alias needs is pruned before the old model has to run again.
    airflow.api.patch("/dags/on_promotion", json={"is_paused": True}).raise_for_status()
    assert Task(airflow, "RollbackModelOperator", store=store, model_name="line").result()["checkpoint_uri"] == champion
    before = {entry.uri: entry.modified for entry in storage.list(f"{store}/")}
    wait_for(lambda: time.time() > max(before.values()) + 2, "the store's clock to move on")
    assert Task(airflow, "PruneStoreOperator", store=store, older_than=1).result()["deleted_objects"] > 50
    kept = {entry.uri for entry in storage.list(f"{store}/")}
    assert {uri for uri in kept if uri.endswith(".ckpt")} == {champion, three["train"]["checkpoint_uri"]}
    assert len([uri for uri in before if uri.endswith(".ckpt")]) > 2 and not list(storage.list(f"{store}/cache/"))
    result = Task(
        airflow,
        "RayXLAPredictOperator",
        store=store,
        checkpoint="line@production",
        source=coming.to_dict("records"),
        output_prefix=f"{store}-predictions",
        device="cpu",
    ).result()
    assert result["predictions_uri"].startswith(f"{store}-predictions/")
    predicted = pd.read_parquet(io.BytesIO(storage.read(f"{result['predictions_uri']}/predictions.parquet")))
    assert predicted["prediction"].to_numpy() == pytest.approx(by_hand(champion, "b", coming), abs=1e-5)
    assert Checkpoint.open(storage, champion).predictor().predict(coming).equals(predicted)
