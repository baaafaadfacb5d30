"""MLflow's limits and its paging, on a real server, and the forms of the connection."""

import json
import time
from contextlib import closing
from dataclasses import replace

import pytest

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.errors import ConfigurationError, MlflowError
from airflow_provider_rayxla.hooks.mlflow import mlflow_server
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.protocol.tracking import FINISHED, TrackedRun
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.tracking.client import Client
from airflow_provider_rayxla.tracking.runs import MlflowRun

NAMES = ["f1@5", "f1#5", "/top", "a//b", "a/../b", "..", ".", "end/", "größe", "x" * 300, "x" * 301, "new\nline", ""]
TRACKED = TrackedRun(TaskRef("d", "r", "t"), "job", {}, None, 1000, "http://airflow/dags/d", FINISHED, 2000)


@pytest.fixture
def client(gateway, s3):
    with closing(Client(mlflow_server("mlflow"), Storage(s3.client))) as opened:
        yield opened


@pytest.fixture
def run(tmp_path):
    return Run(store := Store(Storage(), str(tmp_path)), store.uri("runs", "one"))


def test_any_names_and_amounts_arrive_and_a_broken_off_update_is_completed(client, gateway, server, name, run):
    series = {key: [[1, 0.5], [2, None]] for key in NAMES} | {"many": [[step, 1.0] for step in range(2500)]}
    run.store.write(run.history_uri(1, 1), "history", {"start_step": 0, "series": series})
    tracked = replace(TRACKED, arguments=dict.fromkeys([*NAMES, *map(str, range(150))], "é" * 7000))
    gateway.fault = lambda method, path: 502 if len(gateway.requests) == 15 else None

    with pytest.raises(MlflowError, match="HTTP 502"):
        MlflowRun(client, run, tracked).catch_up()
    MlflowRun(client, run, tracked).catch_up()

    (found,) = server.runs(name)
    assert (len(found["params"]), len(found["metrics"])) == (len(NAMES) + 150, len(NAMES) + 1)
    assert server.steps(found, "many") == list(range(2500)) and found["metrics"]["größe"] == "NaN"
    assert found["status"] == FINISHED and "(<http://airflow/dags/d>)" in found["tags"]["mlflow.note.content"]


def test_a_file_that_is_refused_does_not_keep_the_run_from_ending(client, gateway, server, name, run):
    for file in ("large", "small"):
        run.store.storage.write(f"{run.mlflow_uri}/files/{file}", b"bytes")
    gateway.fault = lambda method, path: 413 if path.endswith("/large") else None

    with pytest.raises(MlflowError, match=r"1 file.* stay in .*HTTP 413"):
        MlflowRun(client, run, TRACKED).catch_up()
    MlflowRun(client, run, TRACKED).catch_up()

    assert [(found["status"], server.files(found)) for found in server.runs(name)] == [(FINISHED, ["small"])]


def test_a_search_reads_every_page(client, name, run):
    for number in range(3):
        made = MlflowRun(client, Run(run.store, f"{run.uri}{number}"), replace(TRACKED, started_at=time.time()))

    query = {"experiment_ids": [made.info["experiment_id"]], "max_results": 1}
    assert len(list(client.search("runs/search", "runs", **query))) == 3


def test_files_go_to_s3_directly_and_never_to_a_folder_of_the_servers(client, store, run, tmp_path):
    (file := tmp_path / "file").write_text("text")

    client.upload({"artifact_uri": store}, file, "a b/c.txt")

    assert client.storage.read(f"{store}/a b/c.txt") == b"text"
    with pytest.raises(MlflowError, match="to which Airflow cannot write"):
        client.upload({"artifact_uri": "/srv/mlruns/1"}, file, "c.txt")


@pytest.mark.parametrize(
    ("connection", "url", "authorization"),
    [
        ({"host": "https://m.example/a/", "password": "token-1\n"}, "https://m.example/a", "Bearer token-1"),
        ({"host": "m.example", "port": 5000, "schema": "https"}, "https://m.example:5000", None),
        ("https://me:word-1234@m.example:8443/a", "https://m.example:8443/a", "Basic bWU6d29yZC0xMjM0"),
        ("http://m.example", "http://m.example", None),
    ],
)
def test_the_forms_of_a_connection(monkeypatch, connection, url, authorization):
    text = connection if isinstance(connection, str) else json.dumps({"conn_type": "http", **connection})
    monkeypatch.setenv("AIRFLOW_CONN_M", text)

    server = mlflow_server("m")

    assert (server.url, server.authorization) == (url, authorization) and "Bearer" not in repr(server)


def test_a_password_in_the_host_is_refused_without_being_quoted(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_M", json.dumps({"conn_type": "http", "host": "https://me:word@m.example"}))

    with pytest.raises(ConfigurationError, match="has credentials") as raised:
        mlflow_server("m")
    assert "word" not in str(raised.value)
