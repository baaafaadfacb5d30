import base64
import json
import uuid

import pytest

from tests.support.mlflow import Api, mlflow_server
from tests.support.proxy import Proxy

LOGIN, PASSWORD = "retrain", "s3cret-of-the-tracker"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield Api(url)


@pytest.fixture
def name():
    """Of this test's experiment and model."""
    return f"delay-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def gateway(server, name, monkeypatch):
    """Stands before the server, under a path and with a password. The connection `mlflow` names it."""
    with Proxy(server.url, prefix="/team") as proxy:
        proxy.token = base64.b64encode(f"{LOGIN}:{PASSWORD}".encode()).decode()
        proxy.demands = lambda method, headers: None if headers["Authorization"] == f"Basic {proxy.token}" else 401
        connection = {"conn_type": "http", "host": proxy.url, "login": LOGIN, "password": PASSWORD}
        monkeypatch.setenv("AIRFLOW_CONN_MLFLOW", json.dumps({**connection, "extra": {"experiment": name}}))
        yield proxy
