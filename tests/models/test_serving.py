"""From awkward files to a batch prediction on the real services, and the same answers from a bare Python."""

import io
import json
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.local.isolation import free_port, http_client
from airflow_provider_rayxla.local.process import Process
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules, promote
from airflow_provider_rayxla.store.root import Store
from tests.released.result_keys import missing_keys
from tests.support import data
from tests.support.canaries import found_in_store
from tests.support.interpreters import AIRFLOW, python_without
from tests.support.tasks import Task
from tests.support.waiting import wait_for

CODE = {
    "features.py": """
import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
def fit(rows):
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), [1]), (StandardScaler(), [2, 3]))
    return encoder.fit(rows.to_pandas().iloc[:, :4].to_numpy())
def encode(frame, state):
    frame = frame.sort_values("a").reset_index(drop=True).query("b > -1")
    label = {"y": frame["y"].to_numpy(np.float32)} if "y" in frame else {}
    return {"id": frame["id"], "x": state.transform(frame.iloc[:, :4].to_numpy()).astype(np.float32), **label}
""",
    "model.py": """
import lightning, torch
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def predict_step(self, batch):
        return self.layer(batch["x"]).squeeze(1)
    def training_step(self, batch):
        return (self.predict_step(batch) - batch["y"]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)
""",
}
SERVICE = Path(__file__).parents[2] / "examples" / "serve.py"
FIRST_ID = 2**60 + 1


def rows(count, seed, postcodes):
    points = data.points(count, seed)
    frame = pd.DataFrame({"id": np.arange(count) + FIRST_ID, "zip": np.resize(postcodes, count)})
    return frame.assign(a=points.a.round(3), b=points.b.round(3), y=lambda f: f.a - 2 * f.b + 3 * (f.zip == "10115"))


@pytest.fixture(scope="module")
def served(airflow, s3, tmp_path_factory):
    folder, raw, storage = tmp_path_factory.mktemp("serving"), data.raw_prefix(), Storage(s3.client)
    store = Store(storage, "s3://mlops/serving")
    # The tests' cluster lacks scikit-learn, which would slow every worker's start.
    (folder / "packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).glob("s[ck]*"):
        (folder / "packages" / entry.name).symlink_to(entry)

    def task(operator, token, **arguments):
        variables = {"PYTHONPATH": str(folder / "packages"), "HF_TOKEN": token}
        return Task(airflow, operator, store=store.root, runtime_env={"env_vars": variables}, **arguments).result()

    code = {"working_dir": str(data.write_files(folder / "code", CODE))}
    data.put(s3, f"{raw}/train/0.csv", rows(200, 0, ["01234", "10115"]))
    data.put(s3, f"{raw}/train/1.csv", rows(200, 1, ["10115"]))
    steps = {"source": f"{raw}/train", "fit": "features:fit", "transform": "features:encode"}
    steps["feature_columns"] = ["id", "zip", "a", "b"]
    dataset = task("RayPreprocessOperator", "canary-old", **code, **steps)
    training = {"model": "model:Line", "global_batch_size": 16, "trainer_kwargs": {"max_epochs": 4}, "device": "cpu"}
    trained = task("RayXLATrainOperator", "canary-old", **code, **training, dataset=dataset)
    coming = rows(70, 2, ["10115"])
    source = data.put(s3, f"{raw}/coming.csv", coming[["b", "a", "zip", "id"]])
    given = {"checkpoint": trained, "source": source, "keep_columns": "id", "device": "cpu"}
    result = task("RayXLAPredictOperator", "canary-new", **given)
    batch = pd.read_parquet(io.BytesIO(storage.read(f"{result['predictions_uri']}/predictions.parquet")))

    python = python_without(folder / "service", *AIRFLOW, "ray", "ray-*", "torch_xla*", "_XLAC*", "transformers*")
    env = {**s3.env, "PYTHONPATH": str(folder / "packages"), "HF_TOKEN": "canary-new"}
    # In yet another order, and with the postcodes as numbers.
    request = coming[["zip", "b", "id", "a"]].astype({"zip": int}).to_dict("records")
    return SimpleNamespace(
        store=store, trained=trained, result=result, coming=coming, batch=batch, python=python, env=env, request=request
    )


def promoted(store, uri):
    alias = Alias(store, "line", "production")
    measured = Measured(uri, {"score": len(alias.history())}, "d", "val")
    alias.append(lambda history: promote(history, measured, None, Rules("score", "max"))[0])


def test_each_prediction_is_beside_its_own_id_after_a_token_was_rotated(served):
    kept = served.coming.sort_values("a").query("b > -1")

    assert not missing_keys("RayXLAPredictOperator", served.result)
    assert served.batch.id.tolist() == kept.id.tolist() and len(kept) < len(served.coming)
    assert served.batch.prediction.tolist() == pytest.approx(kept.y.tolist(), abs=0.01)
    assert found_in_store(served.store.storage, served.store.root, ["canary-old", "canary-new"]) == []


def test_a_python_without_ray_airflow_or_xla_gives_the_same_bits(served):
    script = """
import importlib.util, json, sys
from airflow_provider_rayxla import open_checkpoint
assert not any(map(importlib.util.find_spec, ["ray", "airflow", "torch_xla"]))
frame = open_checkpoint(sys.argv[1]).predictor().predict(json.load(sys.stdin), keep_columns="id")
print(json.dumps([frame.to_dict("list"), frame.dtypes.astype(str).tolist()]))
"""
    command = [served.python, "-c", script, served.trained["checkpoint_uri"]]

    done = subprocess.run(command, input=json.dumps(served.request), env=served.env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [served.batch.to_dict("list"), served.batch.dtypes.astype(str).tolist()]


def test_the_example_service_answers_and_follows_the_alias(served, tmp_path):
    last = Checkpoint.open(served.store.storage, served.trained["checkpoint_uri"])
    earlier, port = last.record.ledger[0].uri, free_port()
    promoted(served.store, earlier)
    options = ["--store", served.store.root, "--port", str(port), "--every", "0.2"]
    service = Process("service", [served.python, SERVICE, "line@production", *options], env=served.env, folder=tmp_path)
    client = http_client(f"http://127.0.0.1:{port}")

    def answer_of(uri):
        assert service.status is None, service.log_tail()
        with suppress(httpx.ConnectError):
            answer = client.post("/", json=served.request).raise_for_status().json()
            return answer["checkpoint_uri"] == uri and [row["prediction"] for row in answer["predictions"]]

    try:
        before = wait_for(lambda: answer_of(earlier), "the first champion")
        promoted(served.store, last.uri)
        after = wait_for(lambda: answer_of(last.uri), "the next champion")
        refused = client.post("/", json={**served.request[0], "a": "many"})
    finally:
        service.kill()

    assert before != after == pytest.approx(served.batch.prediction.tolist(), abs=1e-12)
    assert refused.status_code == 400 and "'many' in the column 'a'" in refused.json()["error"]
