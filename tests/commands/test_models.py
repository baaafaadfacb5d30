"""`rayxla models`, with the connections in Airflow's database."""

import re
import subprocess
import sys
from pathlib import Path

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import metadata
from tests.support.tasks import Task


def test_every_alias_is_listed_with_its_history_and_its_hold(airflow, s3, store):
    model = {"store": store, "model_name": "listed"}
    for score, alias in ((2, "production"), (1, "production"), (3, "staging")):
        uri = f"{store}/runs/r/checkpoints/0001-000001-step-{score}.ckpt"
        Checkpoint.publish(Store(Storage(s3.client), store), Path(__file__), uri, metadata())
        candidate = {"checkpoint_uri": uri, "metrics": {"score": score}, "dataset_uri": "d", "split": "test"}
        Task(airflow, "PromoteCheckpointOperator", candidate=candidate, alias=alias, **model).result()
    Task(airflow, "RollbackModelOperator", to_version=1, hold=True, **model).result()

    command = [Path(sys.executable).with_name("rayxla"), "models", "--store", store]
    listing = subprocess.run(command, env=airflow.env, capture_output=True, text=True, check=True).stdout

    assert re.findall(r"^listed@.*", listing, re.M) == [
        "listed@production: version 3, on hold",
        "listed@staging: version 1",
    ]
    assert re.findall(r"UTC +(\w+) +score (\d)", listing) == [
        ("rollback", "2"),
        ("promote", "1"),
        ("promote", "2"),
        ("promote", "3"),
    ]
