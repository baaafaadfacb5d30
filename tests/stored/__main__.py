"""`python -m tests.stored [NAME]`: write a small store with the real stack, as a sample of the current format version.

A sample that was released is never written again. If a format gains kinds of documents, add one under another name.
"""

import json
import os
import sqlite3
import sys
import tempfile
from pathlib import Path

import pandas as pd

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.local.isolation import GUARDS
from airflow_provider_rayxla.local.stack import Stack
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import FORMAT_VERSION
from tests.support import data
from tests.support.tables import Delta
from tests.support.tasks import Task

HERE = Path(__file__).parent
SAMPLE = HERE / (sys.argv[1] if sys.argv[1:] else f"v{FORMAT_VERSION}")
STORE, SOURCE = f"s3://mlops/{SAMPLE.name}", f"s3://raw/{SAMPLE.name}"


def run_tasks(stack, storage):
    """Returns what Airflow keeps of the tasks, and their arguments."""

    def task(operator, **arguments):
        return Task(stack.airflow, operator, store=STORE, **arguments)

    data.put(stack.s3, f"{SOURCE}/points/0.csv", data.points(60))
    code = {"working_dir": "../stored/code"}
    preprocess = {"source": f"{SOURCE}/points", "fit": "stored_features:fit", "transform": "stored_features:encode"}
    preprocess["splits"] = {"train": 0.8, "val": 0.2}
    dataset = task("RayPreprocessOperator", **code, **preprocess).result()
    train = {"model": "stored_model:Line", "object_args": {"state": dataset["state_uri"]}, "dataset": dataset}
    train |= {"global_batch_size": 8, "trainer_kwargs": {"max_epochs": 2}, "checkpoint_every": 2, "monitor": "val_loss"}
    train["keep_checkpoints"] = 4
    unfinished = task("RayXLATrainOperator", **code, **train, runtime_env={"env_vars": {"STOP_AT": "3"}})
    trained = task("RayXLATrainOperator", **code, **train).result()
    unfinished.error()
    ledger = Checkpoint.open(storage, trained["checkpoint_uri"]).metadata["ledger"]
    first = next(saved for saved in ledger if saved["epoch_end"])
    for candidate in ({**trained, "checkpoint_uri": first["uri"], "metrics": {"val_loss": first["score"]}}, trained):
        task("PromoteCheckpointOperator", candidate=candidate, model_name="line", metric="val_loss").result()
    task("RollbackModelOperator", model_name="line", hold=True).result()
    with sqlite3.connect(stack.airflow.folder / "airflow.db") as database:
        (record,) = database.execute("select value from task_state_store where run_id = ?", [unfinished.key[1]])
    days = data.points(6).assign(day=pd.date_range("2026-01-01", periods=6))
    table = {"source": Delta(stack.s3, days, root=f"{SOURCE}/table").root, "split_time_by": "day"}
    table["splits"] = {"train": None, "test": "2026-01-05"}
    table |= {"fit": "stored_features:fit_scaler", "transform": "stored_features:scale"}
    sharded = {"checkpoint_format": "sharded", "device": "cpu", "strategy": "fsdp", "num_workers": 2}
    scored = task("RayXLAEvaluateOperator", checkpoint=trained, dataset=dataset, split="val", device="cpu").result()
    task("PromoteCheckpointOperator", candidate=scored, model_name="scored", metric="val_loss").result()
    data.put(stack.s3, f"{SOURCE}/days/0.parquet", days.assign(shop=[1, 2] * 3))
    data.put(stack.s3, f"{SOURCE}/shops.csv", pd.DataFrame({"shop": [1, 2], "size": [10, 20]}))
    grouped = {"source": f"{SOURCE}/days", "joins": [{"source": f"{SOURCE}/shops.csv", "on": "shop"}]}
    grouped |= {"group_by": "shop", "order_by": "day", "lookback": 3 * 86400, "transform": "stored_lags:encode"}
    return {
        "arguments": {"preprocess": preprocess, "train": train, "table": table, "grouped": grouped},
        "scored": scored,
        "grouped": task("RayPreprocessOperator", **code, **grouped).result(),
        "dataset": dataset,
        "trained": trained,
        "unfinished": json.loads(record[0]),
        "table": task("RayPreprocessOperator", **code, **table).result(),
        "sharded": task("RayXLATrainOperator", **code, **train, **sharded).result(),
        "script": task("RayXLATrainOperator", **code, script=["stored_script.py"], device="cpu").result(),
    }


if __name__ == "__main__":
    if SAMPLE.exists():
        sys.exit(f"{SAMPLE} exists, and must stay as it is.")
    os.environ.update(GUARDS)
    with tempfile.TemporaryDirectory() as folder, Stack(folder, HERE.parent / "dags") as stack:
        storage = Storage(stack.s3.client)
        files = {"airflow.json": json.dumps(run_tasks(stack, storage), indent=1)}
        for name, root in (("store", STORE), ("source", SOURCE)):
            files |= {entry.uri.replace(root, name): storage.read(entry.uri) for entry in storage.list(f"{root}/")}
    data.write_files(SAMPLE, files)
