"""A DAG or a program written against the release keeps working. Names may be added; none is lost or changed."""

import shutil

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import airflow_provider_rayxla
from airflow_provider_rayxla.ui.plugin import RayXLAPlugin
from tests.released import cases, surface
from tests.released.result_keys import missing_keys
from tests.released.task_instance import TaskInstance
from tests.support.preprocessing import Preprocessor

RELEASED = cases.recorded("surface")


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_released_name_imports_and_takes_what_it_took(path):
    released, now = RELEASED["names"][path], surface.describe(surface.resolve(path))
    if "metric_mode" in released.get("arguments", {}):
        # Its default was a wrong result for half of all metrics. CHANGELOG.md has the step.
        released = {**released, "arguments": {**released["arguments"], "metric_mode": "None"}}

    assert surface.lost(released, now) == []
    added = {name: text for name, text in now.get("arguments", {}).items() if name not in released["arguments"]}
    assert [name for name, text in added.items() if text.endswith("required")] == []


@pytest.mark.parametrize("part", ["commands", "provider"])
def test_flags_connections_and_settings_stay(part):
    assert surface.lost(RELEASED[part], getattr(surface, part)()) == []


def test_routes_stay():
    # The tab's frame is not given a query, which broke Back. tests/ui opens the page with the released one.
    released = {route: {**view, "href": view["href"].partition("?")[0]} for route, view in RELEASED["views"].items()}

    assert surface.lost(released, surface.views()) == []


@pytest.mark.parametrize("route", RELEASED["views"])
def test_a_bookmarked_page_is_still_served(route):
    app = Starlette(routes=[Mount(entry["url_prefix"], entry["app"]) for entry in RayXLAPlugin.fastapi_apps])

    response = TestClient(app).get(f"/{RELEASED['views'][route]['href']}")

    assert (response.status_code, response.headers["content-type"]) == (200, "text/html; charset=utf-8")


@pytest.mark.parametrize(("opener", "result"), [("open_dataset", cases.DATASET), ("open_checkpoint", cases.TRAINED)])
def test_what_a_program_opens_has_the_members_that_it_had(opener, result, folder, ray):
    opened = getattr(airflow_provider_rayxla, opener)(result, aws_conn_id="aws_default")

    assert surface.lost(RELEASED["opened"][opener], surface.members(opened, RELEASED["opened"][opener])) == []


def test_a_dag_that_is_scheduled_on_a_model_names_the_same_asset():
    asset = airflow_provider_rayxla.model_asset("delay")

    assert (asset.name, asset.uri) == ("delay@production", "rayxla://models/delay/production")


WITHOUT_A_JOB = [
    (cases.PREPROCESS, {**cases.SAMPLE_PREPROCESSING, "source": "s3://raw/v1/points.csv"}),
    (cases.TRAIN, {**cases.TRAINING, "skip_if_unchanged": True}),
    (cases.EVALUATE, {"checkpoint": "line@staging", "missing_ok": True, "device": "cpu"}),
    ("PruneStoreOperator", {"older_than": 3600, "list_only": True}),
    *cases.MOVES.values(),
]


@pytest.mark.parametrize(("kind", "arguments"), WITHOUT_A_JOB, ids=[kind for kind, _ in WITHOUT_A_JOB])
def test_a_result_has_its_released_keys_and_pushes_each(kind, arguments, s3, folder, ray, tmp_path):
    """The results of real jobs are checked where those run."""
    instance = TaskInstance(folder, "results")
    if kind == cases.PREPROCESS:
        # The sample is a hit once today's readers have read its file.
        shutil.copytree(folder / "model", tmp_path / "again" / "code")
        Preprocessor(s3, cases.STORE, tmp_path / "again")(**arguments)

    result = instance.execute(cases.operator(kind, arguments))

    assert not missing_keys(kind, result)
    assert {key: instance.xcom[key] for key in result} == result
    assert not ray.requests


def test_a_command_returns_its_job(folder, ray):
    operator = cases.operator("RayJobOperator", {"entrypoint": "true", "wait_for_completion": False})

    assert TaskInstance(folder, "results").execute(operator)["job_id"] == ray.requests[0]["submission_id"]
