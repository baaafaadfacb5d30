"""Who sees the pages under the FAB auth manager."""

import re
import shlex
from pathlib import Path

import pytest

from airflow_provider_rayxla.local.isolation import http_client
from tests.support import oldest_airflow
from tests.support.tasks import Task
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(not oldest_airflow.PYTHON, reason="`make test-long` runs it, on an Airflow with FAB")

MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "permissions.md").read_text()


def test_the_manuals_grant_shows_the_pages_to_the_stock_roles(airflow):
    task = Task(airflow, "RayJobOperator", entrypoint="true").wait("success")
    clients = [http_client(f"{airflow.url}/api/v2") for _ in range(2)]
    for name, client in zip(("viewer", "user"), clients, strict=True):
        token = client.post(f"{airflow.url}/auth/token", json={"username": name, "password": airflow.password})
        client.headers["Authorization"] = f"Bearer {token.json()['access_token']}"
        assert client.get("/plugins").status_code == 403

    airflow.command(*shlex.split(re.search(r"^airflow (roles add-perms .*)", MANUAL, re.M)[1]))

    instance = "/dags/{}/dagRuns/{}/taskInstances/{}".format(*task.key)
    for client in clients:
        wait_for(lambda: client.get("/plugins").is_success, "the grant to count")  # noqa: B023
        (plugin,) = [one for one in client.get("/plugins").json()["plugins"] if one["name"] == "rayxla"]
        assert [view["name"] for view in plugin["external_views"]] == ["Training", "Models"]
        for path in (instance, f"{instance}/xcomEntries/job_id", "/assets", "/assets/events"):
            assert client.get(path).is_success, path
